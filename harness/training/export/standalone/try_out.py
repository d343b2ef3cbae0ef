"""This program runs an export as its recipient would, in a process that cannot import the harness.

It takes the export's folder, and a folder with `request.pickle`, in which it leaves `answer.pickle`.
"""

import importlib
import itertools
import pickle
import sys
from pathlib import Path


def main(export: Path, exchange: Path) -> None:
    """Predict for the requested files, at two batch sizes, and run the model on each requested batch of arrays."""
    request = pickle.loads((exchange / "request.pickle").read_bytes())
    sys.modules["harness"] = None  # type: ignore[assignment]
    sys.path[0] = str(export)
    sys.dont_write_bytecode = True
    model = importlib.import_module("predict").Model()
    answer = {"batches": [model(**arrays) for arrays in request["batches"]], "samples": [], "alone": []}
    if request["rows"]:  # predict passes over a table's totals, so the export is told which rows are samples
        for path, rows in request["rows"].items():
            answer["samples"] += model.predict(path, rows=rows)
        path, rows = next(iter(request["rows"].items()))
        answer["alone"] += itertools.islice(model.predict(path, batch_size=1, rows=rows), 1)
    elif request["paths"]:
        answer["samples"] = list(itertools.islice(model.predict(request["paths"]), request["most"]))
        answer["alone"] = list(itertools.islice(model.predict(request["paths"], batch_size=1), 1))
    (exchange / "answer.pickle").write_bytes(pickle.dumps(answer))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
