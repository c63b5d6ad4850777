"""Reads the pickles that `torch.cuda.memory._dump_snapshot` writes, as plain data."""
