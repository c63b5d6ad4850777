"""Pure functions from a stored run to a report."""
