"""What the kernels and the choice among them need to know of a CPU."""

from typing import NamedTuple


class Processor(NamedTuple):
    """A target, in LLVM's names."""

    triple: str
    name: str
    features: str

    @property
    def vector_bytes(self) -> int:
        features = self.features.split(",")
        return 64 if "+avx512f" in features else 32 if "+avx2" in features else 16

    @property
    def registers(self) -> int:
        """The number of vector registers."""
        return 32 if self.vector_bytes == 64 or self.triple.startswith(("aarch64", "arm64")) else 16

    @property
    def adds_for_free(self) -> bool:
        """Whether each multiply-add unit has an adder beside it. A distance then costs what a product does."""
        return self.name.startswith("znver")
