"""Holds a run's `device_busy_share` against the kernels that Kineto saw in a window."""

from scoring import BUSY_ERROR_POINTS, Figure, Report


def compare_with_window(plain: Report, windowed: Report, has_nvml: bool) -> Figure:
    """The reports are of two runs of one script, the second with an operator window."""
    device = windowed["device"]
    steps = sum(window["steps"] for window in windowed["windows"]["kept"])
    if not device or not steps:
        return Figure("the window has no device activity. Is CUPTI allowed here?", met=False)
    # Kineto's busy time includes copies. And it stretches launch-bound steps, though hardly their
    # kernels, so a step's kernels are laid over the plain run's loop.
    kernels_s = (device["busy_s"] - device["exposed_copy_s"]) / steps
    expected = min(1, kernels_s * plain["steps"]["count"] / plain["loop_s"])
    said = plain.get("device_busy_share")
    text = (
        f"busy {'null' if said is None else f'{said:.1%}'}, and by Kineto {expected:.1%} "
        f"({device['busy_s'] / device['span_s']:.1%} of the window itself, with copies)"
    )
    if said is None:
        return Figure(text, met=False if has_nvml else None)
    return Figure(text, met=100 * abs(said - expected) <= BUSY_ERROR_POINTS)
