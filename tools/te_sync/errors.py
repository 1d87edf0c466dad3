"""The errors that the command line turns into a message and an exit status."""


class SyncError(Exception):
    """A wrong call, or an upstream that cannot be had."""

    exit_status = 2


class ConflictError(SyncError):
    """The upstream, the patches, the lock and the generated files do not fit together."""

    exit_status = 1
