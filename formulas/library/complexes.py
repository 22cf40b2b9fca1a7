"""Complex vectors, as real ones with the real and imaginary parts interleaved."""

from collections.abc import Callable
from functools import partial

from ..graph import ONE, ZERO, Node, apply, concat, fold, permute, spread, window
from ..operations import NAN, binade, less, power, strong_div, where
from ..operations import quadratic_form as real_quadratic_form
from ..primitives import squared_sech

Parts = tuple[Node, Node]


def join(real: Node, imaginary: Node) -> Node:
    """The complex vector with these real and imaginary parts."""
    size = max(real.size, imaginary.size)
    return permute(concat(spread(real, size), spread(imaginary, size)), (2, size), (1, 0))


def parts(z: Node) -> Parts:
    """The real and imaginary parts. Those of a `join` come back as they went in, so chains stay real arithmetic."""
    if z.size % 2:
        raise ValueError(f"a complex vector holds pairs of reals, and this one has size {z.size}")
    size = z.size // 2
    apart = z.args[0] if z.op == "permute" and z.data == ((2, size), (1, 0)) else permute(z, (size, 2), (1, 0))
    if apart.op == "add" and [(arg.op, arg.data) for arg in apart.args] == [("pad", (0,)), ("pad", (size,))]:
        real, imaginary = (arg.args[0] for arg in apart.args)
        if real.size == imaginary.size == size:
            return real, imaginary
    return window(apart, 0, size), window(apart, size, size)


def real(z: Node) -> Node:
    return parts(z)[0]


def imaginary(z: Node) -> Node:
    return parts(z)[1]


def from_real(a: Node) -> Node:
    return join(a, ZERO)


def from_imaginary(a: Node) -> Node:
    return join(ZERO, a)


def conjugate(z: Node) -> Node:
    return join(real(z), -imaginary(z))


def on_parts(build: Callable[..., Node], *operands: Node) -> Node:
    """Applies `build` to the operands' real parts, and separately to their imaginary parts."""
    return join(*(build(*same) for same in zip(*map(parts, operands), strict=True)))


def bilinear(build: Callable[[Node, Node], Node], z: Node, w: Node) -> Node:
    """Extends `build`, a bilinear product of real vectors, to complex ones."""
    (a, b), (c, d) = parts(z), parts(w)
    return join(build(a, c) - build(b, d), build(a, d) + build(b, c))


add = partial(on_parts, Node.__add__)
subtract = partial(on_parts, Node.__sub__)
multiply = partial(bilinear, Node.__mul__)


def scale(factor: Node, z: Node) -> Node:
    return on_parts(factor.__mul__, z)


def divide(z: Node, w: Node) -> Node:
    """z / w. The divisor is first scaled to a modulus near 1, so that its square stays in range."""
    gain = ONE / binade(*parts(w))
    near_one = scale(gain, w)
    return scale(gain, multiply(z, scale(ONE / squared_modulus(near_one), conjugate(near_one))))


def equal(z: Node, w: Node) -> Node:
    return apply("equal", real(z), real(w)) * apply("equal", imaginary(z), imaginary(w))


def plain_power(z: Node, exponent: float) -> Node:
    """z to an exponent that is whole, or ±0.5."""
    one = from_real(power(real(z), 0))
    if abs(exponent) == 0.5:
        return sqrt(z) if exponent > 0 else divide(one, sqrt(z))
    if exponent <= 0:
        return plain_power(divide(one, z), -exponent) if exponent else one
    result = z
    for digit in f"{int(exponent):b}"[1:]:
        result = multiply(result, result)
        result = multiply(result, z) if digit == "1" else result
    return result


def complex_power(z: Node, w: Node) -> Node:
    """z to the power w. For z = 0 that is 1 if w = 0, 0 if w has a positive real part, and NaN otherwise."""
    is_zero = equal(z, from_real(ZERO))
    at_zero = where(less(0, real(w)), 0, where(equal(w, from_real(ZERO)), 1, NAN))
    return on_parts(partial(where, is_zero), from_real(at_zero), exp(multiply(w, log(z))))


def squared_modulus(z: Node) -> Node:
    return power(real(z), 2) + power(imaginary(z), 2)


def modulus(z: Node) -> Node:
    magnitude = binade(*parts(z))
    return apply("sqrt", squared_modulus(scale(ONE / magnitude, z))) * magnitude


def quadratic_form(z: Node, weights: Node) -> Node:
    """The real quadratic form of z's parts. With one weight for each complex entry, both its parts take it."""
    return real_quadratic_form(z, spread(weights, z.size, stride=2) if 2 * weights.size == z.size > 2 else weights)


def angle(z: Node) -> Node:
    return apply("atan2", imaginary(z), real(z))


def exp1j(a: Node) -> Node:
    return join(apply("cos", a), apply("sin", a))


def exp(z: Node) -> Node:
    return scale(apply("exp", real(z)), exp1j(imaginary(z)))


def log(z: Node) -> Node:
    return join(apply("log", modulus(z)), angle(z))


def sqrt(z: Node) -> Node:
    """The principal root. Its larger part comes from a sum, and its smaller from a quotient, so neither cancels."""
    a, b = parts(z)
    is_left = less(a, 0)
    side = where(less(ONE / b, 0), -1, 1)  # the sign of a zero tells the side of the cut
    larger = apply("sqrt", modulus(z) * 0.5 + where(is_left, -a, a) * 0.5)
    smaller = strong_div(b, larger) * 0.5
    return join(where(is_left, smaller * side, larger), where(is_left, larger * side, smaller))


def _cosh_and_sinh(a: Node) -> Parts:
    return (apply("exp", a) + apply("exp", -a)) * 0.5, (apply("expm1", a) - apply("expm1", -a)) * 0.5


def sin(z: Node) -> Node:
    cosh, sinh = _cosh_and_sinh(imaginary(z))
    return join(apply("sin", real(z)) * cosh, apply("cos", real(z)) * sinh)


def cos(z: Node) -> Node:
    cosh, sinh = _cosh_and_sinh(imaginary(z))
    return join(apply("cos", real(z)) * cosh, -apply("sin", real(z)) * sinh)


def tanh(z: Node) -> Node:
    """(sinh a cosh a + i sin b cos b) / (sinh² a + cos² b), with cosh² a divided out so that nothing overflows."""
    a, b = parts(z)
    tanh_a = apply("tanh", a)
    cosine = apply("cos", b)
    damped = cosine * squared_sech(a)
    divisor = tanh_a * tanh_a + cosine * damped
    return join(tanh_a / divisor, apply("sin", b) * damped / divisor)


def total(z: Node) -> Node:
    return on_parts(partial(fold, "sum"), z)


def product(z: Node) -> Node:
    """The product of the complex features, as a tree that multiplies the vector's halves."""
    while z.size > 2:
        z = on_parts(concat, z, from_real(ONE)) if z.size % 4 else z
        half = z.size // 4
        z = multiply(*(on_parts(partial(window, start=start, size=half), z) for start in (0, half)))
    return z
