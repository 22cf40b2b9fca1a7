"""The ways to compute a matrix product."""

from dataclasses import dataclass

# Every kernel sums features on three levels: within a block, the blocks of a run, and then the runs in float64.
SUM_BLOCK = 32  # features
SUM_RUN = 512  # features


@dataclass(frozen=True)
class Precision:
    name: str
    format: str  # the number format of the operands
    planes: int  # 2 splits each operand into a high and a low part, and takes three products
    bits: int  # significant bits of an operand, over all its planes

    @property
    def is_split(self) -> bool:
        """Whether each operand is split into a high and a low part."""
        return self.planes == 2 and self.format not in PLAIN.values()

    @property
    def keeps_the_contract(self) -> bool:
        """Whether its sums are accurate row by row."""
        return self.name in ("accurate", "3xtf32")

    @property
    def is_half(self) -> bool:
        """Whether it is for half data in its own format, which a sum's products then take without rounding."""
        return self in HALF_PRECISIONS.values()

    @property
    def is_integer(self) -> bool:
        """Whether the operands are 8-bit integers, for which products and direct evaluation are both exact."""
        return self in INTEGERS.values()

    @property
    def _rounding(self) -> float:
        return 2.0**-53 if self.format == "f64" else 2.0**-24

    def product_error(self, features: int) -> float:
        """A bound on the error of ⟨left, right⟩, as a share of |left| |right|: from operands, and from truncations."""
        if self.is_integer:
            return 0.0
        terms = (2 * self.planes - 1) * (features + 2)
        return 1.01 * (self.planes + 1) * 2.0**-self.bits + 2.5 * terms * self._rounding

    def evaluation_error(self, features: int) -> float:
        """A bound on the error of direct evaluation and the row and column terms, as a share of the summed |terms|."""
        return 2 * (16 + (0 if self.is_integer else features)) * self._rounding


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
HALF_PRECISIONS = {form: Precision("accurate", form, planes=1, bits=bits) for form, bits in (("f16", 11), ("bf16", 8))}
_ACCURATE_FLOAT64 = Precision("accurate", "f64", planes=1, bits=53)
INTEGERS = {
    "uint8": Precision("accurate", "u8", planes=1, bits=8),
    "int8": Precision("accurate", "s8", planes=1, bits=8),
}
CODES = Precision("accurate", "codes", planes=1, bits=8)  # features that are rounded to bytes (manhattan.py)
PLAIN = {4: "float", 8: "double"}  # the formats of the `fma` engine, whose planes hold a fold's several operands


def resolve(name: str, double: bool) -> Precision:
    """The precision that the user's `precision=` means, for float64 data if `double`."""
    return _ACCURATE_FLOAT64 if double and name == "accurate" else PRECISIONS[name]
