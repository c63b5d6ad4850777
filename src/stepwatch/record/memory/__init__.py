"""The memory of a process, its workers and its GPU, with their CPU and disk use."""
