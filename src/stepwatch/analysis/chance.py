"""How far a count of random samples can be trusted."""

import math

_DEVIATIONS = 2.0  # which chance exceeds, in one direction, once in 44 times


def share_bounds(share: float, count: int) -> tuple[float, float]:
    """Wilson's interval for a share of `count` samples. It holds for a few, and near 0 or 1."""
    if count <= 0:
        return 0.0, 1.0
    share, spread = min(1.0, max(0.0, share)), _DEVIATIONS**2 / count
    middle = share + spread / 2
    reach = math.sqrt(spread * share * (1 - share) + spread**2 / 4)
    return (middle - reach) / (1 + spread), (middle + reach) / (1 + spread)
