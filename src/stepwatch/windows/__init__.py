"""Operator windows: when they are taken, and what becomes of them."""
