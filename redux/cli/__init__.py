"""The commands of `python -m redux`."""

import argparse
import runpy
import sys
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import NoReturn

from ..compat import install_as_pykeops
from ..runtime import cache
from . import demo, doctor


def _run_script(path: str, fail: Callable[[str], NoReturn]) -> None:
    if not Path(path).is_file():
        fail(f"there is no file {path}")
    sys.path[0] = str(Path(path).resolve().parent)
    install_as_pykeops()
    runpy.run_path(path, run_name="__main__")


def _run_module(name: str, fail: Callable[[str], NoReturn]) -> None:
    install_as_pykeops()  # finding a module imports its packages
    if not (find_spec(name.partition(".")[0]) and find_spec(name)):
        fail(f"there is no module {name}")
    runpy.run_module(name, run_name="__main__", alter_sys=True)


def main() -> int:
    """Runs the command in `sys.argv` (demo, doctor, clear-cache or run), and returns its exit status."""
    parser = argparse.ArgumentParser(prog="python -m redux")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("demo", help="run two jobs on real data, on the GPU if there is one, and check them")
    commands.add_parser("doctor", help="report on this installation, try each engine, and say how to mend what fails")
    commands.add_parser("clear-cache", help="delete the compiled kernels on disk")
    run = commands.add_parser("run", help="run a script that was written for PyKeOps, with redux in its place")
    run.add_argument("-m", dest="is_module", action="store_true", help="run a module, as `python -m` does")
    run.add_argument("program", nargs=argparse.PARSER, help="the script or the module, and its arguments")
    given = parser.parse_args()
    if given.command == "doctor":
        return 0 if doctor.main() else 1
    if given.command == "clear-cache":
        count = len(cache.entries())
        cache.trim(0)
        print(f"Deleted {count:,} kernels from {cache.folder()}")
        return 0
    if given.command == "run":
        sys.argv = sys.argv[sys.argv.index(given.program[0], 2) :]
        (_run_module if given.is_module else _run_script)(sys.argv[0], run.error)
        return 0
    if not (find_spec("sklearn") and find_spec("PIL")):
        parser.error("the demo's data comes with scikit-learn and Pillow: pip install scikit-learn pillow")
    return 0 if demo.main() else 1
