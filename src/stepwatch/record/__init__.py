"""Runs inside the training process: collects events and spans, and turns them into records."""
