"""A run's start, its child processes, its standstills and its upload."""
