"""`python -m harness.script.recorded_script SCRIPT ...`: the script as a run recorded it, whatever is on disk now."""

import importlib.machinery
import os
import sys
import types
from pathlib import Path

from harness.record import code_record
from harness.runtime import user_code


def main(words: list[str]) -> None:
    source = code_record.CodeRecord.at(Path(os.environ[code_record.VARIABLE])).sources()["__main__"]
    code_record.use(None)
    del os.environ[code_record.VARIABLE]
    module = sys.modules["__main__"] = types.ModuleType("__main__")
    module.__file__, sys.argv = source.path, words
    if words[0] == "-m":
        name = words[1] + ".__main__" * source.path.endswith("__main__.py")
        module.__spec__, sys.argv = importlib.machinery.ModuleSpec(name, None), [source.path, *words[2:]]
        module.__package__ = module.__spec__.parent
    else:
        sys.path[0] = os.path.dirname(source.path)
    user_code.execute(source, module)


if __name__ == "__main__":
    main(sys.argv[1:])
