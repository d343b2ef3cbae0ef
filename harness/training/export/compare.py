"""This module runs a written export in a process of its own, and compares what it gives with the run's model."""

import pickle
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from harness.runtime import console
from harness.runtime.errors import RunError
from harness.training.export import calls
from harness.training.export.reference import Reference
from harness.training.export.standalone import try_out

# How far an output may be off, as a share of the largest output. Another runtime sums in another order.
TOLERANCE = 1e-4
HALF_TOLERANCE = 5e-2  # for a model in bf16 or fp16, which keeps two or three digits


@dataclass(frozen=True)
class Comparison:
    """This record says on what an export was compared with the run's model, and how close it came."""

    source: str
    samples: int
    largest_difference: float
    largest_output: float
    equal_labels: int | None  # None if there are no classes. Any other samples are ties within the difference.

    def sentence(self) -> str:
        """Return the result in words, for the terminal and the model card."""
        outputs = f"the outputs, of up to {self.largest_output:.3g}, differ by at most {self.largest_difference:.1e}"
        if not self.largest_difference:
            outputs = "the outputs are equal"
        labels = ""
        if self.equal_labels == self.samples:
            labels = "all labels are equal, and "
        elif self.equal_labels is not None:
            labels = f"{self.equal_labels} labels are equal, the others are ties, and "
        samples = console.count(self.samples, "sample")
        return f"Compared with the run's model on {samples} ({self.source}): {labels}{outputs}."


def with_reference(folder: Path, reference: Reference, tolerance: float, scratch: Path, remedy: str) -> Comparison:
    """Run the export in `folder` on the reference's samples, and raise an error unless it gives the same."""
    answer = _run(folder, reference, scratch, remedy)
    if len(answer["samples"]) != len(reference.sample_outputs):
        counts = f"{len(answer['samples'])} samples where predict finds {len(reference.sample_outputs)}"
        raise _refusal(f"It finds {counts}", "Compare on a plainer file, with --compare-on.")
    pairs: list[tuple[np.ndarray, np.ndarray]] = []  # of an expected output and the export's
    for expected, outputs in zip(reference.call_outputs, answer["batches"], strict=True):
        arrays = outputs.values() if isinstance(outputs, dict) else [outputs]
        pairs += zip(expected.values(), arrays, strict=True)
    for samples in (answer["samples"], answer["alone"]):
        pairs += zip(reference.sample_outputs, (sample["output"] for sample in samples), strict=False)
    difference, largest = _largest_difference(pairs, remedy)
    if not difference <= tolerance * largest:
        raise _refusal(f"Its outputs are off by up to {difference:.3g}, for outputs of up to {largest:.3g}", remedy)
    if reference.labels:
        return Comparison(
            reference.source, len(reference.labels), difference, largest, _equal_labels(reference, answer, difference)
        )
    in_batches = sum(len(next(iter(call.tensors().values()))) for call in reference.calls)
    count = len(reference.sample_outputs) + (in_batches if reference.reads in (None, "text") else 0)
    return Comparison(reference.source, count, difference, largest, None)


def _run(folder: Path, reference: Reference, scratch: Path, remedy: str) -> dict[str, Any]:
    """Run the export without the harness, and away from the user's code, and return what it computed."""
    request = {
        "batches": [calls.as_arrays(call.tensors()) for call in reference.calls],
        "paths": [str(path.absolute()) for path in reference.paths],
        "rows": {str(Path(path).absolute()): rows for path, rows in reference.rows.items()},
        "most": len(reference.sample_outputs),
    }
    (scratch / "request.pickle").write_bytes(pickle.dumps(request))
    command = [sys.executable, try_out.__file__, str(folder.absolute()), str(scratch)]
    finished = subprocess.run(command, cwd=scratch, stdin=subprocess.DEVNULL, capture_output=True, check=False)
    if finished.returncode:
        lines = finished.stderr.decode(errors="replace").strip().splitlines()
        last_line = lines[-1][:600] if lines else f"exit status {finished.returncode}"
        raise _refusal(f"Running it failed with {last_line.rstrip('.')}", remedy)
    return pickle.loads((scratch / "answer.pickle").read_bytes())


def _largest_difference(pairs: list[tuple[np.ndarray, np.ndarray]], remedy: str) -> tuple[float, float]:
    """Return the largest difference within the pairs, and the largest finite value that was expected."""
    differences = []
    sizes = []
    for expected, actual in pairs:
        if np.shape(expected) != np.shape(actual):
            raise _refusal(
                f"It gives {list(np.shape(actual))} where the model gives {list(np.shape(expected))}", remedy
            )
        if np.isnan(expected).any():
            raise RunError("The run's model gives NaN, so nothing was exported. Choose another checkpoint.")
        wanted = np.asarray(expected, np.float64)
        differs = wanted != actual  # a masked logit is infinite in both
        differences.append(np.abs(wanted[differs] - np.asarray(actual)[differs]).max(initial=0))
        sizes.append(np.abs(wanted[np.abs(wanted) < 1e30]).max(initial=0))
    return float(np.max(differences)), float(max(sizes))


def _equal_labels(reference: Reference, answer: dict[str, Any], difference: float) -> int:
    """Return how many labels are those of `predict`. Any other is an error, unless the two classes are tied."""
    equal = 0
    for label, sample in zip(reference.labels, answer["samples"], strict=True):
        logits = dict(zip(sample["probabilities"], sample["output"], strict=False))
        if sample["prediction"] == label:
            equal += 1
        elif label not in logits or logits[sample["prediction"]] - logits[label] > 2 * difference:
            fault = f"It says {sample['prediction']} for {sample['file']}, where predict says {label}"
            raise _refusal(fault, "Use predict, or harness.load.")
    return equal


def _refusal(fault: str, remedy: str) -> RunError:
    return RunError(f"The export does not match the run's model, so it was not kept. {fault}. {remedy}")
