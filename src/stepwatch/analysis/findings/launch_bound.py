"""Kernels so small that the device finishes each before the host has launched the next."""

from collections.abc import Iterator

from stepwatch.analysis.findings._advice import Advice, edit, larger_batches, option
from stepwatch.analysis.findings._kind import Cause, Check, Kind
from stepwatch.analysis.run.culprit import find_culprit, where_of
from stepwatch.analysis.run.ledger import Ledger
from stepwatch.analysis.run.loop import MODEL_WORK
from stepwatch.store.rows import FORWARD, HOOKS, OTHER, SYNC

_ONCE_A_BATCH = [*MODEL_WORK, SYNC, HOOKS, OTHER]  # which larger batches make rarer
_NO_KERNELS = 0.01  # of the loop. Even the smallest come to more, so the work is on the CPU
_A_LARGE_PART = 0.25  # of the idle time must be in launching, or fewer kernels would not help


def detect(ledger: Ledger) -> Iterator[Cause]:
    device, samples, idle_s = ledger.data.device, ledger.samples, ledger.idle_s
    if not device or device.waits_are_doubtful:  # then its figure would be no upper bound
        return
    if device.is_measured and device.kernel_s.sum() < _NO_KERNELS * ledger.steady_s:
        return
    not_launching = (
        ledger.activity.host | (device.calls.is_long | device.calls.is_held)[: len(samples)]
    )
    in_model = samples.in_phases(*MODEL_WORK)
    launching_s = idle_s[MODEL_WORK].sum() - ledger.cost_s(in_model & not_launching)
    total_s = float(idle_s[_ONCE_A_BATCH].sum())
    if launching_s < max(ledger.floor_s, _A_LARGE_PART * total_s):
        return
    culprit = find_culprit(samples, samples.in_phases(FORWARD), lambda stack: stack.under_trainer)
    for phase in _ONCE_A_BATCH:
        ledger.take_phase(phase)

    evidence = "The GPU finishes its kernels as fast as the host can launch them"
    if device.is_measured:
        evidence += f", and idles {ledger.per_step(total_s)} between them."
    else:
        evidence += f", for {ledger.per_step(total_s)}. It idles for an unknown part of that."
    evidence += f" The forward pass spends most in {culprit}." if culprit else ""
    advice: Advice = [
        "Launch fewer, larger kernels: ",
        edit("vectorise any Python loop over samples"),
        ", or use ",
        option("torch.compile.mode", None, "reduce-overhead", 'torch.compile(mode="{value}")'),
        " or a CUDA graph. ",
        larger_batches("Larger batches", ledger.data.options.batch_size),
        " do it too, but change what is learned.",
    ]
    share = ledger.share(total_s)
    yield Cause(where_of(culprit), share, evidence, advice, is_upper_bound=not device.is_measured)


KIND = Kind(
    name="launch_bound",
    title="Launching small kernels",
    checks=[
        Check(
            Ledger,
            detect,
            when="The GPU keeps up with the host's launches, and idles between its kernels",
            saving="Its idle time in the passes and around them. Without NVML, that is an upper "
            "bound",
        )
    ],
)
