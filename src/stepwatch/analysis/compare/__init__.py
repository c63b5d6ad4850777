"""Two runs, or two sets of traces, side by side."""
