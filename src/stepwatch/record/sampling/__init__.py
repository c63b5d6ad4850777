"""Samples the stacks of a process's threads."""
