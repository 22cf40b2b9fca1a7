"""A formula as text, for people to read. Nothing parses it."""

from collections import Counter

from ..graph import COLUMN, PARAMETER, ROW, Node, walk
from ..primitives import PRIMITIVES

INFIX = {op: row.infix for op, row in PRIMITIVES.items() if row.infix}
_VARIABLES = {ROW: "x{}_i", COLUMN: "y{}_j", PARAMETER: "p{}"}
_LONGEST_INLINE = 200


def describe(formula: Node) -> str:
    """The formula on one line. Shared and long subformulas get names, so its length is linear in the nodes."""
    order = walk([formula])
    uses = Counter(arg for node in order for arg in node.args)
    texts: dict[Node, str] = {}
    definitions: list[str] = []
    for node in order:
        text = _write(node, [texts[a] for a in node.args])
        if node.args and node is not formula and (uses[node] > 1 or len(text) > _LONGEST_INLINE):
            name = f"t{len(definitions)}"
            definitions.append(f"{name} = {text}")
            text = name
        texts[node] = text
    return "; ".join([*definitions, texts[formula]])


def _write(node: Node, args: list[str]) -> str:
    if node.op in INFIX:
        return f"({args[0]} {INFIX[node.op]} {args[1]})"
    match node.op:
        case "variable":
            return _VARIABLES[node.axes].format(*node.data)
        case "constant":
            return f"{node.data[0]:g}"
        case "supplied":
            return "{}{}".format(*node.data)
        case "neg":
            return f"(-{args[0]})"
        case "power":
            return f"{args[0]}^{node.data[0]}"
        case "window":
            return f"{args[0]}[{node.data[0]}:{node.data[0] + node.size}]"
    return f"{node.op}({', '.join([*args, *map(str, node.data)])})"
