"""The user's own spans, and cProfile for those that are chosen."""
