"""The error that users' bad input raises, and which errors of the system are worth a retry."""

import errno

from stepwatch.system.package import stable_name

_PASSING = {errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.EAGAIN, errno.EIO}
_PASSING |= {errno.ESTALE, errno.ENOTCONN, errno.ETIMEDOUT}  # of network file systems


@stable_name
class InputError(ValueError):
    """A path or setting that can't be used. The message names the cause and the fix."""


def may_pass(error: OSError) -> bool:
    """Whether the same call may well work a little later."""
    return error.errno in _PASSING
