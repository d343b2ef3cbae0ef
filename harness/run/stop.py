"""A `Stop` is how the core tells its host that the run is saved and its loop must end."""

from dataclasses import dataclass

from harness.record.ending import Paused
from harness.runtime import signals


@dataclass(frozen=True)
class Stop:
    """A Stop names the signal that ends an attempt, or else the setting or call that pauses it."""

    signal: int = 0
    cause: str = "trainer.stop_at"

    def exception(self) -> BaseException:
        """Return the exception that leaves the loop, so that no code after it takes the model for finished."""
        return signals.stop_for(self.signal) if self.signal else Paused(self.cause)

    def message(self, step: int, how_to_continue: str) -> str:
        """Return the line that tells the user where the run stands."""
        what = f"Stopped by {signals.name_of(self.signal)}" if self.signal else "Paused"
        return f"{what} at step {step}, and saved. To continue: {how_to_continue}"


def obey(stop: Stop | None) -> None:
    """Leave the loop by an exception, if the core has returned a stop."""
    if stop:
        raise stop.exception()
