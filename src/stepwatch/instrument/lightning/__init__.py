"""Turns what a Lightning Trainer does into stages, spans and events."""
