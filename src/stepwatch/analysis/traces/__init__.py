"""Pure functions from traces' columns to one typed report."""
