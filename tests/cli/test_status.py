from support import (
    python,
)


def test_reading_a_run_imports_neither_torch_nor_the_users_code(straight):
    script = f"""
import sys
from harness.cli import main
main(["status", {str(straight())!r}]), main(["check", {str(straight())!r}]), main(["report", {str(straight())!r}])
try:
    main(["train", "--help"])
except SystemExit:
    assert not {{"torch", "pydantic", "pydantic_core"}} & sys.modules.keys()
main(["export", {str(straight())!r}, "-o", "weights.pt"])
assert "mine" not in sys.modules
"""
    assert "Wrote step 21" in python("-c", script)
