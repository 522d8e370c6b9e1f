"""A call can be invalid (`refimpl.InvalidInput`), unsupported, or meant for a backend that is unavailable."""


class UnsupportedCall(NotImplementedError):
    """The call is valid, but outside the limits of every kernel that may run it."""

    reasons: tuple[str, ...] = ()  # each limit that it is outside


class BackendUnavailable(RuntimeError):
    """The backend cannot run on this machine. The message says why."""
