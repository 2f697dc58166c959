import sys

from ._features.tools.cli import main

if __name__ == "__main__":
    sys.exit(main())
