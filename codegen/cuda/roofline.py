"""The time that a plan's arithmetic alone would take: no kernel can be faster."""

from typing import NamedTuple

from ...formulas.analysis.plan import Plan, per_pair
from ...formulas.graph import FOLDS, REARRANGEMENTS, Node, fold, walk
from ...formulas.primitives import facts
from .hardware import INSTRUCTIONS
from .packing import second_format
from .tiling import steps_of

# An H200's rates per second, which an H100 shares. Those of f16, tf32 and f64 are measured, and the others follow from
# them or from the clock.
TENSOR_OPERATIONS = {"f16": 756e12, "bf16": 756e12, "tf32": 410e12, "f64": 57e12, "u8": 1512e12, "s8": 1512e12}
EXPONENTIALS = 4.2e12
INSTRUCTION_RATE = 3.3e13


class Roofline(NamedTuple):
    seconds: float
    unit: str  # the hardware unit that is busy for `seconds`


def roofline(plan: Plan, pairs: int) -> Roofline:
    """The least time for this many pairs: that of the busiest hardware unit."""
    return max(by_unit(plan, pairs))


def by_unit(plan: Plan, pairs: int) -> tuple[Roofline, Roofline, Roofline]:
    """How long the pairs keep the tensor cores, the special function units and the ordinary ones busy."""
    value, _ = plan.estimates
    nodes = per_pair((value,) if plan.factor else plan.estimates)
    instructions = sum(map(_instructions, nodes)) + (1 if plan.factor else plan.reduction.width)
    for each in plan.tiled:
        instructions += each.features * sum(map(_instructions, walk([fold(each.op, each.summand)])))
    if plan.enclosure:  # an instruction takes four bytes, at half the usual rate
        instructions += plan.products[0].features // 2
    specials = sum(node.size for node in nodes if facts(node).cost == "special")
    if plan.reduction.kind == "exp_sum":
        specials += plan.reduction.value.size
    return (
        Roofline(pairs * _products(plan), "tensor-core products"),
        Roofline(pairs * specials / EXPONENTIALS, "exponentials and roots"),
        Roofline(pairs * instructions / INSTRUCTION_RATE, "ordinary instructions"),
    )


def _products(plan: Plan) -> float:
    """The seconds that one pair takes on the tensor cores."""
    if not plan.products or plan.enclosure:
        return 0
    form = plan.precision.format
    first = INSTRUCTIONS[form].depth * sum(steps_of(plan)) / TENSOR_OPERATIONS[form]
    second = plan.factor.right.size / TENSOR_OPERATIONS[second_format(plan)] if plan.factor else 0
    return 2 * (3 if plan.precision.is_split else 1) * (first + second)


def _instructions(node: Node) -> int:
    """The fewest instructions that a node takes for one pair. A sum's additions fuse with its multiplications."""
    if node.op in FOLDS:
        return 0 if node.op == "sum" and node.args[0].op in ("mul", "power") else node.args[0].size
    if node.op == "power":
        return node.size * int(node.data[0] - 1).bit_length()
    return 0 if facts(node).cost == "free" or node.op in REARRANGEMENTS or not node.args else node.size
