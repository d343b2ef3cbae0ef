"""This module tells the user when saved weights are run by other code than the code that trained them."""

from harness.record.code_record import CodeRecord
from harness.record.folder import RunFolder
from harness.runtime import console, user_code
from harness.runtime.errors import InputError


def warn_if_edited(folder: RunFolder, step: int, remedy: str | None = None) -> None:
    """Warn if a module of the user's that is imported now differs from the one that trained the run to `step`.

    Call it once the model is built, since only the modules imported so far are compared.
    """
    recorded_attempts = [attempt for attempt in folder.history() if attempt.code]
    if not recorded_attempts:
        return
    earlier = [attempt for attempt in recorded_attempts if attempt.start_step < step]
    attempt = earlier[-1] if earlier else recorded_attempts[0]
    try:
        recorded = CodeRecord.at(folder.code / str(attempt.code)).sources()
    except InputError as problem:
        console.warn(f"Cannot tell whether the code has changed since {folder} was trained. {problem}")
        return
    edited = [
        source.path
        for name, source in user_code.imported().items()
        if name != "__main__"
        and name in recorded
        and source.content.splitlines() != recorded[name].content.splitlines()
    ]
    if edited:
        console.warn(
            f"The source of {console.some(edited)} has changed since {folder} was trained. The new code is used, "
            f"so the results may not be the run's. {remedy or f'The recorded files are in {folder}/code.'}"
        )
