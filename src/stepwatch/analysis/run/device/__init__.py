"""A loop on an asynchronous device: its timeline, and what the host's time costs it."""
