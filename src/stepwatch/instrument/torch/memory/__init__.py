"""Watches the memory of a training loop: its level, its parts, and what holds it."""
