"""The kernels compile for sm_70, which only the NVRTC of CUDA 12 knows. `.ci/run` installs that for this file."""

import pytest

from redux.codegen.cuda.source import PATTERNS, SORT, source
from redux.formulas.analysis.manhattan import on_bytes
from redux.runtime.cuda import compiler, kernels

from .test_compilation import GPUS, generate, reduction_of, spills

pytestmark = pytest.mark.skipif(70 not in compiler.capabilities(), reason="needs the NVRTC of CUDA 12")


@pytest.mark.parametrize(
    ("engine", "name", "features", "kind"),
    [
        *(("wmma", "gauss", features, "sum") for features in (16, 64, 128, 784)),
        ("wmma", "gauss", 32, "gradient"),
        ("wmma", "sqdist", 64, "exp_sum"),
        ("wmma", "sqdist", 64, "smallest"),
        ("direct", "manhattan", 37, "sum"),
        *(("fma", "manhattan", 37, kind) for kind in ("exp_sum", "smallest")),
        ("rank", "manhattan", 37, "smallest"),
    ],
)
def test_each_engine_compiles_and_fits_in_registers(engine, name, features, kind):
    reduction = reduction_of(name, features, kind)
    assert spills(generate(engine, reduction, 70), 70) == 0
    assert spills(generate(engine, reduction, 70, per_point=True), 70) == 0


def test_the_other_kernels_compile():
    plan = on_bytes(reduction_of("manhattan", 64, "smallest")).plan
    for text in (SORT, PATTERNS, source(plan, kernels.geometry_of("bytes", plan, 4, GPUS[70]), 4)):
        assert spills(text, 70) == 0
