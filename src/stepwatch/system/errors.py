"""The error that users' bad input raises, and what to make of the system's own errors."""

import errno

_PASSING = {errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.EAGAIN, errno.EIO}
_PASSING |= {errno.ESTALE, errno.ENOTCONN, errno.ETIMEDOUT}  # of network file systems


class InputError(ValueError):
    """A path or setting that can't be used. The message names the cause and the fix."""


def may_pass(error: OSError) -> bool:
    """Whether the same call may well work a little later."""
    return error.errno in _PASSING


def reason_for(error: Exception) -> str:
    """The cause of a failure of a local or remote file system, to go inside a sentence."""
    return getattr(error, "strerror", None) or str(error).rstrip(".")
