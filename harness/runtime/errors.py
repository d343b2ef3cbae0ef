"""The errors that are shown as a message, without a traceback."""


class HarnessError(Exception):
    """An error whose text gives the cause and the remedy."""

    status = 1


class RunError(HarnessError):
    """The run cannot go on: a non-finite loss, a full disk, no good checkpoint."""


class InputError(HarnessError):
    """The request is wrong, and nothing was harmed."""

    status = 2


class Displaced(RunError):
    """The run's folder was removed, moved or replaced while it was being written."""


class NonFinite(RunError):
    """Training has diverged. What it reached is not worth saving, and trying again would not help."""


class Unreachable(RunError):
    """A store is down or out of reach, which may pass."""


class Superseded(RunError):
    """Another machine has claimed the run's mirror."""

    def __str__(self) -> str:
        return "Another machine has taken over this run's mirror. This one stops, and writes nothing more there."
