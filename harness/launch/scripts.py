"""This module keeps the script supervisor's former entry point, until its last caller has moved."""

from typing import Any

from harness.launch.supervision.script_attempts import ScriptAttempts
from harness.launch.supervision.supervisor import Supervisor


def ScriptSupervisor(*arguments: Any, **options: Any) -> Supervisor:
    return Supervisor(ScriptAttempts(*arguments, **options))
