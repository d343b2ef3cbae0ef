"""Plants that change which checks `doctor --test --full` runs."""

import re

from harness.evidence.doctor import full_test
from harness.evidence.doctor.results import Finding

import mine


def only(pattern):
    every = full_test._checks
    full_test._checks = lambda device: [check for check in every(device) if re.search(pattern, check.name)]


def made_up(*names):
    """Each check is named for the fault in `mine.FAULTS` that it meets before it passes, if there is such a fault."""

    def check(name):
        def find(bench):
            print("some chatter")
            mine.FAULTS.get(name, lambda: None)()
            return Finding("passed", "a | in\ntwo lines")

        return full_test._Check(name, "fp32", find)

    full_test._checks = lambda device: [check(name) for name in names]
