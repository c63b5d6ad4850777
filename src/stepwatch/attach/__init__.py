"""Turns what torch does into events. Every patch of other people's code is here."""
