"""The Lightning host relies on the order of things inside Lightning's loops, which no public promise covers.

If this test fails after an upgrade, read the changes to the file that it names against lightning_private.py, run the
other tests of the host, and then note the new digest here.
"""

import ast
import hashlib
import importlib.util
from pathlib import Path

import pytest

DIGESTS = {
    "loops/loop.py": "be29d04ebf1e",
    "loops/fit_loop.py": "ea309e16ec5b",
    "loops/training_epoch_loop.py": "2339f0f1f963",
    "loops/evaluation_loop.py": "f47bf48f8143",
    "loops/fetchers.py": "f3c7deb184c3",
    "trainer/connectors/logger_connector/logger_connector.py": "baff35fcf088",
    "trainer/connectors/logger_connector/result.py": "1fb57c55c4db",
    "trainer/connectors/signal_connector.py": "ea3b207d039a",
    "callbacks/model_checkpoint.py": "bca5f2903cd0",
}


def digest_of(path):
    """Return a digest of a file's functions. Comments, docstrings, annotations and imports are no part of it."""
    lines = []
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.FunctionDef):
            lines += [node.name, *(argument.arg for argument in node.args.args)]
        elif isinstance(node, ast.Attribute):
            lines.append(node.attr)
        elif isinstance(node, ast.If | ast.While | ast.Return | ast.Compare | ast.Assign | ast.AugAssign):
            lines.append(type(node).__name__)
    return hashlib.sha256(" ".join(lines).encode()).hexdigest()[:12]


@pytest.mark.parametrize(("package", "inner"), [("lightning", "pytorch"), ("pytorch_lightning", "")])
def test_the_private_code_that_the_host_relies_on_is_unchanged(package, inner):
    spec = importlib.util.find_spec(package) or pytest.skip(f"needs {package}")
    root = Path(spec.origin).parent / inner
    assert {name: digest_of(root / name) for name in DIGESTS} == DIGESTS
