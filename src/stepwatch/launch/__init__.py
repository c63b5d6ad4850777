"""Runs a command under the profiler, and has each of its Python processes join the run."""
