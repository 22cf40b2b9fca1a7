"""`python -m redux demo`."""

import argparse
import sys
from importlib.util import find_spec

from . import demo


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m redux")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("demo", help="run two jobs on real data, on the GPU if there is one, and check them")
    parser.parse_args()
    if not (find_spec("sklearn") and find_spec("PIL")):
        parser.error("the demo's data comes with scikit-learn and Pillow: pip install scikit-learn pillow")
    return 0 if demo.main() else 1


if __name__ == "__main__":
    sys.exit(main())
