"""The same as `sparsefuse predict`."""

import sys

from sparsefuse.cli import main

if __name__ == "__main__":
    main(["predict", *sys.argv[1:]])
