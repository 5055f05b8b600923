"""`python -m sparge_rocm`."""

import sys

from sparge_rocm.cli import main

if __name__ == "__main__":
    sys.exit(main())
