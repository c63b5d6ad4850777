"""Measures one memory snapshot: its peak, what holds that, and its free blocks."""
