"""Finds the steps and phases in the log of events."""
