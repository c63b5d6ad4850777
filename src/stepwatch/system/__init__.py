"""Units, errors, stderr, secrets and processes: what knows nothing of profiling."""
