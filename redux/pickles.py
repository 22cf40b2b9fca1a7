"""The state that pickles hold, and the migration of earlier versions. Every later release must read it.

Each stored name is written out here, and follows no name in the code. docs/internals.md describes the format.
"""

import copyreg
import sys
from collections.abc import Callable
from types import ModuleType, SimpleNamespace
from typing import Any

from torch import Tensor

from .formulas.graph import flatten, unflatten
from .ops.calls import Call, TopK
from .ops.expression import Binding, Expression, Indices, Placeholder
from .ops.inputs import to_numpy
from .ops.solve.system import System
from .runtime.ranges import Ranges

VERSION = 2  # version 1 has no number: it holds the objects' attributes as they were in release 0.1.0

State = dict[str, Any]


def version_of(state: Any) -> int:
    """Raises if this release cannot read the state."""
    version: int = state.get("version", 1) if isinstance(state, dict) else 1
    if version > VERSION:
        raise ValueError(
            f"this pickle was written by a later redux, in format {version}, and this one reads up to format "
            f"{VERSION}: upgrade redux"
        )
    return version


def slots_of_version_1(state: tuple[State | None, State], slot: str) -> tuple[Any, State]:
    """From Python's default state of an object with slots: one slot's value, and a subclass's attributes."""
    attributes, slots = state
    return slots[slot], attributes or {}


def expression_state(expression: Expression) -> State:
    return {
        "formula": flatten(expression.formula),
        "variables": [_binding_state(binding) for binding in expression.bindings],
        "batch": expression.batch,
        "rows": expression.rows,
        "columns": expression.columns,
        "ranges": expression.ranges,
        "backend": expression.backend,
    }


def restore_expression(state: State) -> Expression:
    """The device is that of the tensors, which `torch.load(map_location=...)` may have moved."""
    bindings = tuple(map(_restore_binding, state["variables"]))
    devices = (b.data.device for b in bindings if isinstance(b.data, Tensor) and (b.data.dim() or not b.data.is_cpu))
    return Expression(
        formula=unflatten(state["formula"]),
        bindings=bindings,
        batch=state["batch"],
        rows=state["rows"],
        columns=state["columns"],
        device=next(devices, None),
        ranges=state["ranges"],
        backend=state["backend"],
    )


def _binding_state(binding: Binding) -> State:
    data = binding.data
    state = {"size": binding.size, "axes": binding.axes, "batch": binding.batch, "points": binding.points}
    if isinstance(data, Placeholder):
        return state | {"placeholder": (data.position, data.name)}
    if isinstance(data, Indices):
        return state | {"indices": (data.selected, data.selected_from)}
    return state | {"data": data}


def _restore_binding(state: State) -> Binding:
    if "placeholder" in state:
        data: Any = Placeholder(*state["placeholder"])
    else:
        data = Indices(*state["indices"]) if "indices" in state else state["data"]
    return Binding(data, state["size"], state["axes"], state["batch"], state["points"])


def action_state(action: Call | TopK | System) -> State:
    """What a deferred reduction does when it is called."""
    state: State = {"over_rows": action.over_rows}
    if isinstance(action, TopK):
        return state | {"kind": "topk", "k": action.k, "largest": action.largest}
    if isinstance(action, System):
        return state | {"kind": "solve", "unknown": action.unknown, "right": action.right, "is_flat": action.is_flat}
    state |= {"kind": "reduction", "name": action.name, "weight": flatten(action.weight)}
    return state | {"k": action.k, "nan": action.nan, "is_complex": action.is_complex}


def restore_action(state: State, exported: Callable[[Tensor], Any]) -> Call | TopK | System:
    """`exported` converts a tensor to the user's kind of array."""
    over_rows = state["over_rows"]
    if state["kind"] == "topk":
        return TopK(state["k"], over_rows, state["largest"])
    if state["kind"] == "solve":
        return System(state["unknown"], state["right"], over_rows, exported, state["is_flat"])
    return Call(state["name"], over_rows, unflatten(state["weight"]), state["k"], state["nan"], state["is_complex"])


def restore_ranges(arrays: tuple[Any, ...]) -> Ranges:
    return Ranges(arrays)


copyreg.pickle(Ranges, lambda ranges: (restore_ranges, (tuple(ranges),)))

# Version 1 names these objects by the modules that held them, and fills in their fields by position or by name. A class
# whose fields change needs a stand-in here that builds it from the old ones; tests/stored shows when.
_VERSION_1: dict[str, State] = {
    "bindings": {"Bound": Expression, "Binding": Binding, "Placeholder": Placeholder, "Indices": Indices},
    "calls": {"Call": Call, "TopK": TopK},
    "inputs": {"to_numpy": to_numpy},
    "ranges": {"Ranges": Ranges},
    "solve": {"System": System},
    "symbolic": {"Symbolic": SimpleNamespace(_exported=lambda result: result)},
}
for _name, _members in _VERSION_1.items():
    sys.modules[f"redux.{_name}"] = ModuleType(f"redux.{_name}")
    vars(sys.modules[f"redux.{_name}"]).update(_members)
