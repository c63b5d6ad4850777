"""The C modules, their Python twins, and the codes of the events that they log."""
