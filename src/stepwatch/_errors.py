class InputError(ValueError):
    """A path or setting that can't be used. The message names the cause and the fix."""
