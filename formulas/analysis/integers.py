"""Sums over 8-bit or bool features that are one exact product of the data as it stands."""

from functools import lru_cache

from ..graph import COLUMN, ONE, PAIR, ROW, ZERO, Node, rewrite
from ..operations import base_of_square, squared_norm
from ..reductions import Reduction
from .guards import plain_terms
from .plan import MOST_PRODUCTS, Plan, product_value
from .precisions import INTEGERS
from .separation import Product, distance

FLOAT32_FEATURES = 256  # 256 · 255² < 2^24: up to here, float32 holds every such sum
_INT32_FEATURES = 32768  # 32768 · 255² < 2^31: up to here, the 32-bit accumulators hold every such sum


@lru_cache(maxsize=1024)
def on_integers(reduction: Reduction, types: tuple[str, ...], real_bytes: int) -> Plan | None:
    """The plan with exact integer products, or None unless every sum over a pair's features is one.

    `types` names each variable's dtype.
    """
    products: list[Product] = []
    used: set[str] = set()

    def as_product(node: Node) -> Node:
        if node.op != "sum" or node.axes != PAIR:
            return node
        kind, operands = _pattern(node.args[0])
        own = {types[operand.data[0]] if operand.op == "variable" else "" for operand in operands}
        features = node.args[0].size
        most = _INT32_FEATURES if real_bytes == 8 or own == {"bool"} else FLOAT32_FEATURES
        is_pair = {(operand.axes, operand.size) for operand in operands} == {(ROW, features), (COLUMN, features)}
        if not is_pair or features > most or (kind in ("different", "same") and own != {"bool"}):
            used.add("")  # no integer precision has this dtype
            return node
        used.update(own)
        a, b = sorted(operands, key=lambda operand: operand.axes)
        sizes = squared_norm(a) * 0.5, squared_norm(b) * 0.5
        products.append(Product(features, a, b, ZERO, ZERO, ZERO, ONE, *sizes) if kind == "dot" else distance(a, b))
        value = product_value(len(products) - 1)
        return -value + features if kind == "same" else value

    estimates = rewrite(plain_terms(reduction), as_product)
    for name, precision in INTEGERS.items():
        if used <= {name, "bool"} and 0 < len(products) <= MOST_PRODUCTS:
            return Plan(reduction, precision, tuple(products), estimates)
    return None


def _pattern(summand: Node) -> tuple[str, tuple[Node, ...]]:
    """The kind of a summand ("distance", "different", "same" or "dot"), and its operands.

    For bits, |a - b| and a != b both equal (a - b)², and a == b is 1 minus that.
    """
    first = summand.args[0] if summand.args else summand
    if first.op == "sub" and base_of_square(summand):
        return "distance", first.args
    if first.op == "sub" and summand.op == "abs":
        return "different", first.args
    if summand.op == "equal":
        return ("different", first.args) if first.op == "equal" and summand.args[1] is ZERO else ("same", summand.args)
    return "dot", summand.args if summand.op == "mul" else ()
