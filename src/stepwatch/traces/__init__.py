"""Kineto JSON to columns. Nothing is interpreted here."""
