"""Which sums can take their exponentials a power of two too large, and divide each tile's sum by it.

A narrow kernel has many subnormal terms, and arithmetic on those takes a processor up to a hundred times as long.
Lifted, they are normal numbers. They gain the digits that underflow would take, and no other term changes a bit. A row
whose tile overflows takes it again without the lift.
"""

from collections.abc import Container

from ...formulas.graph import REARRANGEMENTS, ZERO, Node, walk

EXPONENTIALS = ("exp", "exp2")
_LINEAR = ("add", "sub", "neg", "abs", "sum", *REARRANGEMENTS)


def can_lift(terms: tuple[Node, ...], inputs: Container[Node]) -> bool:
    """Whether a factor on all the exponentials of a pair is that factor on the product of its terms."""
    degrees: dict[Node, int] = {}
    for node in walk(terms, stop=inputs.__contains__):
        found = {0} if node in inputs else _degrees(node, [degrees[arg] for arg in node.args])
        if len(found) != 1:
            return False
        (degrees[node],) = found
    return sum(degrees[term] for term in terms) == 1


def _degrees(node: Node, args: list[int]) -> set[int]:
    """The powers of the factor that the node's parts gain, from those of its arguments. Empty if it gains no power."""
    if not any(args):
        return {int(node.op in EXPONENTIALS)}
    match node.op:
        case "mul" | "strong_mul":
            return {sum(args)}
        case "fma":
            return {args[0] + args[1], args[2]}
        case "div" | "quick_div" | "strong_div" if not args[1]:
            return {args[0]}
        case "where" if not args[0]:
            return {degree for branch, degree in zip(node.args[1:], args[1:], strict=True) if branch is not ZERO}
    return set(args) if node.op in _LINEAR else set()
