"""Standing in for PyKeOps. Nothing here takes effect before `install_as_pykeops` is called."""

import sys
import warnings
from pathlib import Path

# The folder of `pykeops.py` and `keopscore.py`. Unlike `sys.modules`, `sys.path` reaches a spawned child process.
FOLDER = str(Path(__file__).with_name("path"))
_CLIENTS = ("geomloss", "gpytorch", "torchdr", "falkon")  # they look for PyKeOps once, when they are imported


def install_as_pykeops() -> None:
    """Makes `import pykeops` and `import keopscore` give redux in this process. Call it before either import."""
    for name in ("pykeops", "keopscore"):
        if name in sys.modules and not getattr(sys.modules[name], "is_redux", False):
            raise RuntimeError(
                f"{name} is already imported, and redux cannot take its place: call redux.install_as_pykeops() before "
                "any import that uses it, or start the program with `python -m redux run script.py`"
            )
    if FOLDER in sys.path:
        return
    if early := [name for name in _CLIENTS if name in sys.modules]:
        warnings.warn(
            f"{' and '.join(early)} looked for PyKeOps before install_as_pykeops(), and found none", stacklevel=2
        )
    sys.path.insert(0, FOLDER)
