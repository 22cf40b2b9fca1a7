"""Hypothesis's strategies for whole reductions, and their reference in dense float64.

A formula is a tree of tuples. The contract leaves a formula its own cancellation, so the reference is also evaluated
with every step disturbed by a tenth of the tolerance. How far that moves it is allowed on top.
"""

import math
import operator
from typing import NamedTuple

import torch
from hypothesis import strategies as st

from redux import LazyTensor, cluster

from . import clouds
from .dense import Dense


def sigmoid(a):
    """PyTorch's own derivative cancels where this is near 1."""
    return torch.nn.functional.logsigmoid(a).exp()


UNARY = {
    "neg": operator.neg,
    "square": lambda a: a**2,
    "cube": lambda a: a**3,
    "abs": torch.abs,
    "sin": torch.sin,
    "tanh": torch.tanh,
    "atan": torch.atan,
    "sigmoid": torch.sigmoid,
    "exp": torch.exp,
    "log1p": torch.log1p,
    "rsqrt": torch.rsqrt,
}
BINARY = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv, "minimum": torch.minimum}
LAZY = {
    **UNARY,
    **BINARY,
    "sqrt": torch.sqrt,
    "relu": torch.relu,
    "sum": lambda a: a.sum(-1),
    "max": lambda a: a.max(-1),
    "first": lambda a: a[0],
    "rolled": lambda a: a[1:].concat(a[0]) if a.ndim > 1 else a,
    "concat": lambda a, b: a.concat(b),
}
DENSE = {
    **UNARY,
    **BINARY,
    "sqrt": lambda a: Dense(a).sqrt().array,
    "relu": lambda a: torch.where(a < 0, 0, a),
    "sigmoid": sigmoid,
    "tanh": lambda a: a.detach().tanh() + 2 * (sigmoid(2 * a) - sigmoid(2 * a.detach())),
    "sum": lambda a: a.sum(-1, keepdim=True),
    "max": lambda a: a.max(-1, keepdim=True).values,
    "first": lambda a: a[..., :1],
    "rolled": lambda a: a.roll(-1, -1),
    "concat": lambda a, b: Dense(a).concat(b).array,
}

# x and y are points of any scale, which `s` and `scales` share. p, q, b and w are positive, and near 1.
X, Y, DIFFERENCE = ("/", "x", "s"), ("/", "y", "s"), ("-", "x", "y")
SCALED = st.sampled_from([("/", DIFFERENCE, "s"), ("/", DIFFERENCE, "scales"), ("/", ("-", "y", "x"), "s")])
OF_ROWS = st.sampled_from([X, "p", ("sqrt", "p"), ("rolled", X), ("tanh", X), ("*", "p", X)])
OF_COLUMNS = st.sampled_from([Y, "q", ("log1p", "q"), ("*", "b", Y), ("rolled", "q"), ("/", "y", "scales")])


def trees(op, *arguments):
    return st.tuples(st.sampled_from(op.split()), *arguments)


def functions_of(argument):
    """Each is defined on all the reals."""
    shapes = [
        *(lambda a, op=op: (op, a) for op in ("neg", "square", "abs", "sin", "tanh", "atan", "sigmoid", "relu")),
        lambda a: ("exp", ("neg", ("abs", a))),
        lambda a: ("exp", ("/", ("square", a), -2)),
        lambda a: ("log1p", ("square", a)),
        lambda a: ("rsqrt", ("+", ("square", a), 1)),
        lambda a: ("/", 0.7, ("+", 1, ("square", a))),
        lambda a: ("*", a, 0.3),
        lambda a: ("-", a, 20),
    ]
    return st.builds(lambda shape, a: shape(a), st.sampled_from(shapes), argument)


def mean(vector):
    return ("/", ("sum", vector), "features")


DISTANCES = st.just(("/", ("sum", ("square", DIFFERENCE)), ("*", ("square", "s"), "features"))) | trees(
    "square", SCALED
).map(mean)
POLYNOMIALS = st.one_of(
    trees("*", OF_ROWS, OF_COLUMNS),
    trees("square", trees("+ -", OF_ROWS, OF_COLUMNS)),
    trees("*", SCALED | trees("square", SCALED), OF_ROWS | OF_COLUMNS),
    trees("cube", SCALED),
    trees("+ -", trees("*", OF_ROWS, OF_COLUMNS), trees("square", SCALED) | OF_ROWS),
)
PRODUCTS = st.one_of(DISTANCES, trees("exp", trees("neg", DISTANCES)), trees("sqrt", DISTANCES), POLYNOMIALS.map(mean))
PAIRED = SCALED | trees("+ * minimum", OF_ROWS, OF_COLUMNS)
FOLDS = functions_of(PAIRED).map(mean) | trees("max", PAIRED | trees("abs", SCALED))
HOISTED = st.just("b") | trees("first", OF_ROWS | OF_COLUMNS) | trees("square", OF_ROWS | OF_COLUMNS).map(mean)


def scalars(core):
    """Each holds the core."""
    others = PRODUCTS | FOLDS | HOISTED | trees("first", PAIRED)
    once = st.one_of(core, functions_of(core), trees("+ - * minimum", core, others))
    return st.one_of(once, functions_of(once), trees("+ *", functions_of(others), once))


def vectors(scalar):
    wide = st.one_of(st.just("w"), OF_COLUMNS, OF_ROWS, SCALED, PAIRED, functions_of(PAIRED))
    return trees("* * +", scalar, wide) | trees("concat", scalar, trees("*", scalar, wide))


class Case(NamedTuple):
    formula: tuple
    reduction: str
    weight: object
    kept: int
    over_rows: bool
    dtype: torch.dtype
    rows: int
    columns: int
    features: int
    batches: tuple  # of the rows, the columns and the parameters
    cloud: str
    scale: float
    is_strided: bool
    is_sparse: bool
    differentiated: tuple
    seed: int


BATCHES = [((), (), ())] * 4 + [((3,), (3,), ()), ((2,), (), (2,)), ((), (2,), ()), ((2, 1), (1, 2), (2, 2))]
SIZES = st.sampled_from([33, 2, 7, 63, 64, 65, 127, 129, 257, 700, 2500]) | st.integers(2, 300)
FEATURES = st.sampled_from([17, 1, 2, 3, 8, 9, 16, 33, 64, 70, 130, 300]) | st.integers(1, 48)
STRUCTURED = ["clusters-3", "clusters-10", "twins", "far-points", "padding", "heavy-tails", "sparse", "sheet"]
CLOUDS = ["plain", "offset", "clusters", "duplicates", "close", "outlier", "mixed-units", *STRUCTURED]


@st.composite
def cases(draw, engine, most_values):
    core = PRODUCTS if engine in ("mma", "wmma", "wgmma") else PRODUCTS | FOLDS
    reduction = draw(st.sampled_from(["sum", "logsumexp", "sumsoftmaxweight", "Kmin", "sum", "mean", "min", "max"]))
    is_wide = reduction != "sumsoftmaxweight" and draw(st.integers(0, 1 if reduction == "sum" else 5)) == 1
    formula = draw(vectors(scalars(core)) if is_wide else scalars(core))
    weights = {"logsumexp": st.sampled_from([None, "b"] + ["w", "q"] * (not is_wide))}
    weights["sumsoftmaxweight"] = st.just("w") | OF_COLUMNS | SCALED
    weight = draw(weights.get(reduction, st.none()))
    has_float64 = engine != "wgmma" or reduction in ("Kmin", "min", "max")
    dtype = draw(
        st.sampled_from([torch.float32] * 4 + [torch.float64] * 2 * has_float64 + [torch.half, torch.bfloat16])
    )
    features, batches, sizes = draw(FEATURES), draw(st.sampled_from(BATCHES)), [draw(SIZES), draw(SIZES)]
    while math.prod([features, *sizes, *torch.broadcast_shapes(*batches)]) > most_values:
        sizes[sizes[0] < sizes[1]] = max(sizes) // 2 + 1
    names = sorted(leaves(formula) | leaves(weight))
    return Case(
        *(formula, reduction, weight, draw(st.sampled_from([3, 1, 10, 40])), draw(st.booleans()), dtype),
        *(*sizes, features, batches, draw(st.sampled_from(CLOUDS))),
        1.0 if dtype == torch.half else draw(st.sampled_from([1.0, 1e-6, 1e-2, 1e3, 1e6])),
        *(draw(st.booleans()), draw(st.integers(0, 5)) == 1),
        tuple(draw(st.lists(st.sampled_from(names), min_size=1, max_size=2, unique=True))),
        draw(st.integers(0, 2**16)),
    )


def leaves(tree):
    if isinstance(tree, tuple):
        return set().union(*map(leaves, tree[1:]))
    return {tree} - {"features"} if isinstance(tree, str) else set()


def tensors_of(case, device):
    torch.manual_seed(case.seed)
    (row_batch, column_batch, batch), features = case.batches, case.features
    x, y = torch.randn(*row_batch, case.rows, 1, features), torch.randn(*column_batch, 1, case.columns, features)
    units = 10 ** (4 * torch.rand(features) - 3) if case.cloud == "mixed-units" else torch.ones(features)
    if case.cloud == "offset":
        x, y = x + 100, y + 100
    elif case.cloud == "clusters":
        centres = 50 * torch.randn(3, features)
        x, y = (t + centres[torch.randint(3, t.shape[:-1])] for t in (x, y))
    elif case.cloud in ("duplicates", "close"):
        pool, blur = torch.randn(9, features), 1e-3 * (case.cloud == "close")
        x, y = (blur * t + pool[torch.randint(9, t.shape[:-1])] for t in (x, y))
    elif case.cloud == "outlier":
        y[..., 0, :] *= 300
    elif case.cloud in STRUCTURED:
        counts = [t.shape[:-1].numel() for t in (x, y)]
        both = clouds.CLOUDS[case.cloud](sum(counts), features).split(counts)
        x, y = (points.view(t.shape) for points, t in zip(both, (x, y), strict=True))
    found = {"x": x * units * case.scale, "y": y * units * case.scale}
    shapes = {"p": x.shape, "q": y.shape, "b": (*y.shape[:-1], 1), "w": (*y.shape[:-1], 5), "s": (*batch, 1, 1, 1)}
    found |= {name: 0.5 + torch.rand(shape) for name, shape in shapes.items()}
    found |= {"s": found["s"] * case.scale, "scales": (0.5 + torch.rand(features)) * units * case.scale}
    found = {name: tensor.to(device, case.dtype) for name, tensor in found.items()}
    if case.is_strided:
        found = {name: torch.stack([tensor, tensor], -1)[..., 1] for name, tensor in found.items()}
    return {name: tensor.requires_grad_(name in case.differentiated) for name, tensor in found.items()}


def pattern_of(case):
    """`ranges`, and the pairs that it keeps: some of each row and column."""
    labels = [torch.randint(3, (size,)).sort().values for size in (case.rows, case.columns)]
    ends = [torch.searchsorted(each, torch.arange(4)).unfold(0, 2, 1) for each in labels]
    keep = torch.rand(3, 3) < 0.4
    keep[labels[0][0]] = keep[:, labels[1][-1]] = True
    return cluster.from_matrix(*ends, keep), keep[labels[0]][:, labels[1]]


def evaluate(tree, values, table, step=lambda value: value):
    """`values` gains every subformula."""
    if tree not in values:
        if not isinstance(tree, tuple):
            return tree
        values[tree] = step(table[tree[0]](*(evaluate(each, values, table, step) for each in tree[1:])))
    return values[tree]


def lazily(case, tensors, **options):
    """The result, and for a selection its columns. Kmin's results have the shape (*batch, points, K, features)."""
    values = {name: LazyTensor(tensor) for name, tensor in tensors.items()} | {"features": float(case.features)}
    formula, weight = (evaluate(tree, values, LAZY) for tree in (case.formula, case.weight))
    axis = max(formula.nbatchdims, 0 if weight is None else weight.nbatchdims) + (not case.over_rows)
    if weight is not None:
        formula.batchdims = torch.broadcast_shapes(formula.batchdims or (), weight.batchdims or ())
        return getattr(formula, case.reduction)(weight=weight, axis=axis, **options), None
    if case.reduction == "Kmin":
        both = formula.Kmin_argKmin(case.kept, axis, **options)
        return tuple(tensor if formula.ndim > 1 else tensor[..., None] for tensor in both)
    if case.reduction in ("min", "max"):
        both = getattr(formula, f"{case.reduction}_arg{case.reduction}")(axis, **options)
        return tuple(tensor[..., None, :] for tensor in both)
    return getattr(formula, case.reduction)(axis, **options), None


class Disturbed(torch.autograd.Function):
    """In both passes. It also notes the largest magnitude that it sees."""

    @staticmethod
    def forward(ctx, value, disturb):
        ctx.disturb = disturb
        return disturb(value)

    @staticmethod
    def backward(ctx, cotangent):
        return ctx.disturb(cotangent), None


class Disturbance:
    def __init__(self, share, floor, device, draw=0):
        self.share, self.floor, self.largest = share, floor, 0.0
        self.generator = torch.Generator(device).manual_seed(draw)

    def __call__(self, value):
        return Disturbed.apply(value, self._apply)

    def _apply(self, value):
        self.largest = max(self.largest, value.abs().nan_to_num(math.inf, math.inf).max().item())
        noise = 1 + torch.rand(value.shape, generator=self.generator, dtype=value.dtype, device=value.device)
        noise *= 2 * torch.randint(2, value.shape, generator=self.generator, device=value.device) - 1
        return torch.where(
            value.abs() < self.floor * (self.share != 0), 0 * value, value * (1 + self.share / 2 * noise)
        )


def densely(case, tensors, kept_pairs, step):
    """The formula's values and the weights, with the reduced axis last but one, and which pairs count."""
    values = dict(tensors) | {"features": float(case.features)}
    formula, weight = (evaluate(tree, values, DENSE, step) for tree in (case.formula, case.weight))
    weight = formula.new_ones(1) if weight is None else weight
    shape = torch.broadcast_shapes(formula.shape[:-1], weight.shape[:-1])
    arrays = [step(array.expand(*shape, -1)) for array in (formula, weight)] + [kept_pairs[..., None].expand(*shape, 1)]
    return [array.transpose(-3, -2) if case.over_rows else array for array in arrays]
