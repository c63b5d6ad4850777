"""A run's start, its child processes, its hangs and its upload."""
