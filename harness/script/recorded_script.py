"""This module runs a script as a run recorded it, whatever is on disk now.

It is started as `python -m harness.script.recorded_script SCRIPT ...`, with the record named in the environment.
"""

import importlib.machinery
import os
import sys
import types
from pathlib import Path

from harness.record import code_record
from harness.runtime import user_code


def main(argv: list[str]) -> None:
    """Run the recorded main module as Python would for `python ARGV`, with its imports taken from the record too."""
    source = code_record.CodeRecord.at(Path(os.environ[code_record.VARIABLE])).sources()["__main__"]
    code_record.use(None)
    del os.environ[code_record.VARIABLE]
    module = types.ModuleType("__main__")
    module.__file__ = source.path
    sys.modules["__main__"] = module
    if argv[0] == "-m":
        name = f"{argv[1]}.__main__" if source.path.endswith("__main__.py") else argv[1]
        sys.argv = [source.path, *argv[2:]]
        module.__spec__ = importlib.machinery.ModuleSpec(name, None)
        module.__package__ = module.__spec__.parent
    else:
        sys.argv = argv
        sys.path[0] = os.path.dirname(source.path)
    user_code.execute(source, module)


if __name__ == "__main__":
    main(sys.argv[1:])
