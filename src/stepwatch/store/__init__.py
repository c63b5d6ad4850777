"""The run folder's format, with its writer and its reader."""
