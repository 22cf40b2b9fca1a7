"""A summand over the features as a SymPy polynomial in atoms that depend on i alone or on j alone.

SymPy sees only symbols and integers, and only sums, products and powers of them.
"""

from functools import reduce
from operator import add, mul

import sympy

from ..graph import ONE, PAIR, PARAMETER, REARRANGEMENTS, Node, constant, rewrite, spread, walk
from ..operations import power
from .centring import centred, is_centred_difference
from .rewrites import window_of_operands

# Beyond these a summand stays a fold: its products would be too many to pay, and factoring it slow.
_MOST_NODES = 128
_MOST_TERMS = 24
_MOST_DEGREE = 12
_LARGEST_COEFFICIENT = 2**24  # a larger one might be rounded, or overflow, where the formula as written does not
_TOO_LONG = f"its summand expands to more than {_MOST_TERMS} terms, or to a degree above {_MOST_DEGREE}"

Difference = tuple[Node, Node]  # a_i and b_j, centred


class NotPolynomialError(Exception):
    """The summand is no polynomial of a useful size. The message tells a user why."""


def _obstacle(op: str) -> str:
    """Why this operation keeps a summand from being a polynomial, in a user's words."""
    if op in REARRANGEMENTS:
        return "it rearranges features that depend on both i and j"
    names = {
        "div": "a divisor",
        "strong_div": "a divisor",
        "pow": "a power that is no whole number",
        "less": "a comparison",
        "equal": "a comparison",
        "where": "a choice",
    }
    return f"{names.get(op, op)} depends on both i and j"


class Atoms:
    """The nodes that a summand's symbols stand for, and the translation both ways."""

    def __init__(self, width: int) -> None:
        self.width = width
        self.nodes: dict[sympy.Symbol, Node] = {}
        self.differences: dict[sympy.Expr, Difference] = {}
        self._symbols: dict[Node, sympy.Symbol] = {}

    def is_scalar(self, node: Node) -> bool:
        return node.size < self.width

    def axes(self, expression: sympy.Expr) -> int:
        """Which of i and j the expression depends on."""
        return reduce(int.__or__, (self.nodes[s].axes for s in expression.free_symbols), PARAMETER)

    def polynomial(self, summand: Node) -> sympy.Expr:
        """The centred summand, expanded. Raises NotPolynomialError if it is no polynomial of a useful size."""

        def is_atom(node: Node) -> bool:
            return node.axes != PAIR or self.is_scalar(node)

        (summand,) = rewrite([summand], window_of_operands)
        if len(walk([summand], stop=is_atom)) > _MOST_NODES:
            raise NotPolynomialError(f"its summand has more than {_MOST_NODES} operations")
        summand = centred(summand)
        found: dict[Node, sympy.Expr] = {}
        for node in walk([summand], stop=is_atom):
            found[node] = self._atom(node) if is_atom(node) else self._combine(node, [found[a] for a in node.args])
        return found[summand]

    def formula(self, expression: sympy.Expr) -> Node:
        """The node that computes a polynomial."""
        terms = []
        for term in expression.as_ordered_terms():
            coefficient, monomial = term.as_coeff_Mul()
            powers = [factor.as_base_exp() for factor in monomial.as_ordered_factors() if factor != 1]
            factors = [power(self.nodes[symbol], int(exponent)) for symbol, exponent in powers]
            if coefficient != 1 or not factors:
                factors.append(constant(float(coefficient)))
            terms.append(reduce(mul, factors))
        return reduce(add, terms)

    def vector(self, expression: sympy.Expr) -> Node:
        """The node that computes a polynomial, broadcast to the summand's width."""
        return spread(self.formula(expression), self.width)

    def _atom(self, node: Node) -> sympy.Expr:
        """The symbol of a node that is not expanded further, or the value of a small whole constant."""
        if node.op == "constant" and node.data[0].is_integer() and abs(node.data[0]) <= _LARGEST_COEFFICIENT:
            return sympy.Integer(int(node.data[0]))
        if node.op == "neg" and node.args[0].op != "neg":
            return -self._atom(node.args[0])
        if node not in self._symbols:
            self._symbols[node] = symbol = sympy.Symbol(f"a{len(self._symbols):03}")
            self.nodes[symbol] = node
        return self._symbols[node]

    def _combine(self, node: Node, args: list[sympy.Expr]) -> sympy.Expr:
        match node.op:
            case "add":
                result = args[0] + args[1]
            case "sub":
                result = args[0] - args[1]
                if is_centred_difference(node):
                    self.differences[result] = spread(node.args[0], self.width), spread(node.args[1], self.width)
            case "neg":
                result = -args[0]
            case "mul" | "strong_mul":
                result = args[0] * args[1]
            case "div" | "strong_div" if node.args[1].axes != PAIR or self.is_scalar(node.args[1]):
                result = args[0] * self._atom(ONE / node.args[1])
            case "power" if node.data[0] * len(sympy.Add.make_args(args[0])) <= _MOST_TERMS:
                result = args[0] ** node.data[0]
            case "power":
                raise NotPolynomialError(_TOO_LONG)
            case op:
                raise NotPolynomialError(f"its summand is no polynomial, since {_obstacle(op)}")
        result = sympy.expand(result)
        coefficients = result.as_coefficients_dict().values()
        if len(coefficients) > _MOST_TERMS or sympy.total_degree(result) > _MOST_DEGREE:
            raise NotPolynomialError(_TOO_LONG)
        if any(abs(coefficient) > _LARGEST_COEFFICIENT for coefficient in coefficients):
            raise NotPolynomialError("its summand expands to coefficients that float32 would round")
        return result
