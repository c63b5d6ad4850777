"""Turns what a script asks of torch into events, and annotates the traces of windows."""
