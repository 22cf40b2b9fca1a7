"""The ways to compute a matrix product."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Precision:
    name: str
    format: str  # of the operands
    planes: int  # 2 splits each operand into a high and a low part, and takes three products
    bits: int  # significant bits of an operand, over all its planes

    def error(self, features: int) -> float:
        """A bound on |product - direct evaluation|, as a share of the summed magnitudes of the terms.

        Rounding both operands and dropping the product of the low planes cost under 4 · 2^-bits. Each feature
        then costs at most one truncated addition in the product (2 units of rounding) and one rounded
        addition in each of the direct evaluation and the row and column terms.
        """
        rounding = 2.0**-53 if self.format == "f64" else 2.0**-24
        return 4 * 2.0**-self.bits + 4 * (features + 8) * rounding


PRECISIONS = {
    precision.name: precision
    for precision in (
        Precision("accurate", "f16", planes=2, bits=22),
        Precision("fast", "f16", planes=1, bits=11),
        Precision("tf32", "tf32", planes=1, bits=11),
        Precision("3xtf32", "tf32", planes=2, bits=22),
        Precision("bf16", "bf16", planes=1, bits=8),
    )
}
ACCURATE_HALF = Precision("accurate", "f16", planes=1, bits=11)
_ACCURATE_FLOAT64 = Precision("accurate", "f64", planes=1, bits=53)


def resolve(name: str, double: bool) -> Precision:
    return _ACCURATE_FLOAT64 if double and name == "accurate" else PRECISIONS[name]
