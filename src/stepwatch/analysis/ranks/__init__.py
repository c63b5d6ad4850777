"""What only the ranks of a run, side by side, can show."""
