"""The failures that the command line reports as one message, with no traceback."""

import errno


class UserError(Exception):
    """A mistake in the user's input. The message says what, where, and what to do. Exit code 2."""


class MissingFiles(UserError):
    """A path, glob, URL or Hub name leads to nothing."""


class RunFailed(Exception):
    """Work that began properly could not go on: divergence, a full disk, a lost process. Exit code 1."""


class Diverged(RunFailed):
    """The loss, gradient or weights blew up. The same run would do so again, so nothing retries it."""


def is_disk_full(error: OSError) -> bool:
    return error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def describe_error(error: BaseException) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0].rstrip('.')}"
