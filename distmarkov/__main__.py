"""``python -m distmarkov``."""

import sys

from distmarkov.cli import main

if __name__ == "__main__":
    sys.exit(main())
