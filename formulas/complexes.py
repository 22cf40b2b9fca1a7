"""Complex vectors, as real ones with the real and imaginary parts interleaved."""

from .graph import ZERO, Node, apply, concat, fold, permute, spread, window
from .operations import power

Parts = tuple[Node, Node]


def join(real: Node, imaginary: Node) -> Node:
    size = max(real.size, imaginary.size)
    return permute(concat(spread(real, size), spread(imaginary, size)), (2, size), (1, 0))


def parts(z: Node) -> Parts:
    """Those of a `join` come back as they went in, so a chain of operations stays real arithmetic on them."""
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


def add(z: Node, w: Node) -> Node:
    return join(real(z) + real(w), imaginary(z) + imaginary(w))


def subtract(z: Node, w: Node) -> Node:
    return join(real(z) - real(w), imaginary(z) - imaginary(w))


def scale(factor: Node, z: Node) -> Node:
    return join(factor * real(z), factor * imaginary(z))


def multiply(z: Node, w: Node) -> Node:
    (a, b), (c, d) = parts(z), parts(w)
    return join(a * c - b * d, a * d + b * c)


def divide(z: Node, w: Node) -> Node:
    (a, b), square = parts(multiply(z, conjugate(w))), squared_modulus(w)
    return join(a / square, b / square)


def integer_power(z: Node, exponent: int) -> Node:
    one = from_real(power(real(z), 0))
    if exponent <= 0:
        return divide(one, integer_power(z, -exponent)) if exponent else one
    result = z
    for digit in f"{exponent:b}"[1:]:
        result = multiply(result, result)
        result = multiply(result, z) if digit == "1" else result
    return result


def squared_modulus(z: Node) -> Node:
    return power(real(z), 2) + power(imaginary(z), 2)


def modulus(z: Node) -> Node:
    return apply("sqrt", squared_modulus(z))


def angle(z: Node) -> Node:
    return apply("atan2", imaginary(z), real(z))


def exp1j(a: Node) -> Node:
    return join(apply("cos", a), apply("sin", a))


def exp(z: Node) -> Node:
    return scale(apply("exp", real(z)), exp1j(imaginary(z)))


def total(z: Node) -> Node:
    return join(fold("sum", real(z)), fold("sum", imaginary(z)))
