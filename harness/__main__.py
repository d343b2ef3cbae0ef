import sys

from harness.cli import main
from harness.runtime import console

if __name__ == "__main__":
    if sys.argv[1:2] == [console.VERBATIM]:
        del sys.argv[1]
    sys.exit(main())
