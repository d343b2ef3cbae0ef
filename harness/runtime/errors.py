"""Define the errors that are shown as a message, without a traceback."""


class HarnessError(Exception):
    """A HarnessError's text gives the cause and the remedy, and its `status` is the command's exit status."""

    status = 1


class RunError(HarnessError):
    """The run cannot go on: a non-finite loss, a full disk, no good checkpoint."""


class InputError(HarnessError):
    """The request is wrong, and nothing was harmed."""

    status = 2


class Displaced(RunError):
    """The run's folder was removed, moved or replaced while it was being written."""


class NonFinite(RunError):
    """A loss or a weight is NaN or infinite. What training has reached is not worth saving."""

    def __init__(self, text: str, step: int) -> None:
        super().__init__(text, step)
        self.text = text
        self.step = step
        self.replay = False  # true the first time it happens: a replay is then to show whether it comes back

    def __str__(self) -> str:
        return self.text


class Unreachable(RunError):
    """A store is down or out of reach, which may pass."""


class Superseded(RunError):
    """Another machine has claimed the run's mirror."""

    def __str__(self) -> str:
        return "Another machine has taken over this run's mirror. This one stops, and writes nothing more there."
