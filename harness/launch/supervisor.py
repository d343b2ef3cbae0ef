"""This module keeps the supervisor's former entry point, until its last caller has moved."""

from typing import Any

from harness.launch.supervision import supervisor
from harness.launch.supervision.trainer_attempts import TrainerAttempts


def Supervisor(*arguments: Any, **options: Any) -> supervisor.Supervisor:
    return supervisor.Supervisor(TrainerAttempts(*arguments, **options))
