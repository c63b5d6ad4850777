"""What it costs to pass a batch from a DataLoader worker to the training thread."""

from stepwatch.analysis.run.loop_data import LoopData

_TYPICAL_S = 0.0013


def handover_s(data: LoopData) -> float:
    return _TYPICAL_S
