"""Puts measurements and findings together into the reports on runs and on traces."""
