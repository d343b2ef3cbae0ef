"""These records hold what the full test found, and put it into words."""

import collections
import dataclasses
from dataclasses import dataclass, field
from typing import Any, Literal

from harness.evidence.doctor.selftest import Check, Machine
from harness.runtime import console

Verdict = Literal["passed", "measured", "not applicable", "failed", "not run"]


@dataclass(frozen=True)
class Finding:
    """A Finding is what one check returns. A measurement is reported and not judged, and has its `figures`."""

    verdict: Verdict
    detail: str
    figures: dict[str, float] = field(default_factory=dict)

    @staticmethod
    def of(check: Check) -> "Finding":
        """Return the finding of one of the short test's checks."""
        return Finding("passed" if check.passed else "failed", check.detail)


@dataclass(frozen=True)
class Result:
    """A Result is one row of the table. Its fields are JSON keys."""

    name: str
    precision: str
    result: Verdict
    detail: str
    figures: dict[str, float]
    seconds: float

    def __str__(self) -> str:
        return f"{self.result:<15}{self.name}, {self.precision} ({self.seconds:.0f} s): {self.detail}"


@dataclass(frozen=True)
class Report:
    """A Report is the whole test's outcome, with the machine and the versions that it holds for."""

    machine: Machine
    versions: dict[str, str]
    date: str
    seconds: float
    checks: list[Result]

    @property
    def passed(self) -> bool:
        """Return whether some check passed, and none failed or was left out for lack of time."""
        verdicts = {check.result for check in self.checks}
        return "passed" in verdicts and verdicts.isdisjoint({"failed", "not run"})

    def as_json(self) -> dict[str, Any]:
        """Return the report with the top-level keys of the short test's JSON, and some more."""
        about = {**self.versions, **dataclasses.asdict(self.machine), "date": self.date, "seconds": self.seconds}
        return {"passed": self.passed, **about, "checks": [dataclasses.asdict(check) for check in self.checks]}


def markdown(report: Report) -> str:
    """Return the report as a heading line, a table and a count of the verdicts."""
    machine = report.machine
    driver = f", driver {machine.driver}" if machine.driver else ""
    versions = ", ".join(f"{name} {version}" for name, version in report.versions.items())
    lines = [f"**{machine.hardware}** (`{machine.device}`){driver}, on {report.date}: {versions}.", ""]
    rows = [(check.name, check.precision, check.result, check.detail) for check in report.checks]
    for row in [("Check", "Precision", "Result", "Detail"), ("---",) * 4, *rows]:
        cells = (" ".join(cell.split()).replace("|", r"\|").replace("<", r"\<") for cell in row)
        lines.append(f"| {' | '.join(cells)} |")
    counts = collections.Counter(check.result for check in report.checks)
    summary = ", ".join(f"{count} {verdict}" for verdict, count in counts.items())
    outcome = "Nothing failed." if report.passed else "The test failed. Please paste this into a bug report."
    return "\n".join([*lines, "", f"{summary}, in {console.duration(report.seconds)}. {outcome}"])
