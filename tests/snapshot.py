"""Shows that a refactoring has changed no kernel. It needs no GPU.

    python -m tests.snapshot write BEFORE      # on the old commit
    python -m tests.snapshot write AFTER       # on the new one
    python -m tests.snapshot compare BEFORE AFTER

A snapshot holds the headers, and the generated CUDA of every formula of the table, on every engine, for each kind of
reduction and a gradient. Two kernels are equal if their tokens are, comments aside, or else if they compile to the same
PTX but for names.
"""

import argparse
import re
import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from fnmatch import fnmatch
from itertools import product
from pathlib import Path

import torch

from redux import LazyTensor
from redux.codegen.cuda.headers import headers
from redux.runtime.cuda import compiler

from .support import table

FEATURES = {"direct": 5, "fma": 40, "mma": 40, "wmma": 40, "wgmma": 64}
REDUCTIONS = {
    "sum": {"reduction": "sum"},
    "logsumexp": {"reduction": "logsumexp"},
    "min": {"reduction": "min"},
    "Kmin": {"reduction": "Kmin", "K": 5},
    "gradient": {"reduction": "sum"},
}
VARIED = ("gauss", "dot", "wide-columns", "manhattan")  # these formulas also take each of the variants
VARIANTS = {
    "float64": {"dtype": torch.float64},
    "long": {"features": 1100},
    **{name: {"precision": name} for name in ("fast", "3xtf32", "bf16")},
}


def cases():
    for case in product(table.FORMULAS, FEATURES, REDUCTIONS):
        yield *case, "plain"
    yield from product(VARIED, FEATURES, REDUCTIONS, VARIANTS)


def sources(case):
    """The case's kernels by file name. There are none where the engine refuses the formula."""
    name, engine, reduction, variant = case
    options = {"features": FEATURES[engine], "dtype": torch.float32} | VARIANTS.get(variant, {}) | REDUCTIONS[reduction]
    formula = table.FORMULAS[name]
    tensors = table.data(2, 2, options.pop("features"), options.pop("dtype"))
    variables = [LazyTensor(tensor) for tensor in table.arguments(formula, tensors)]
    if reduction == "gradient":
        options["gradient"] = variables[0]
    try:
        explanation = formula.build(*variables).explain(sizes=(10**5, 10**5), gpu="sm_90", engine=engine, **options)
    except ValueError:
        return {}
    return {
        f"{'.'.join(case)}.{number}.{kernel}.cu": each.cuda(kernel)
        for number, each in enumerate(explanation.passes)
        for kernel in ("reduce", "prepare")
    }


def write(folder, pattern, mapped=map):
    (folder / "include").mkdir(parents=True)
    for name, text in headers().items():
        (folder / "include" / name).write_text(text, encoding="utf-8")
    for found in mapped(sources, [case for case in cases() if fnmatch(".".join(case), pattern)]):
        for name, text in found.items():
            (folder / name).write_text(text, encoding="utf-8")


def tokens(path):
    return re.findall(r"\w+|\S", re.sub(r"//.*", "", path.read_text(encoding="utf-8")))


def header_tokens(folder):
    return {path.name: tokens(path) for path in (folder / "include").iterdir()}


def ptx(path):
    """With symbols, labels and registers numbered in the order of their first use. It is kept beside the source."""
    compiled = path.with_suffix(".ptx")
    if not compiled.exists():
        included = {each.name: each.read_text(encoding="utf-8") for each in (path.parent / "include").iterdir()}
        flags = compiler.PER_PAIR if path.name.endswith(".reduce.cu") else ()
        binary, _ = compiler.compile_for("compute_90a", path.read_text(encoding="utf-8"), included, *flags)
        compiled.write_bytes(binary)
    numbers = {}
    text = re.sub(r"//.*", "", compiled.read_text(encoding="utf-8"))
    uses = Counter(re.findall(r"\w+", text))  # every C++ constant is declared, even if no instruction reads it
    text = re.sub(r"(?m)^\.global \.align \d+ \.\w+ (\w+)\b.*", lambda line: line[0] if uses[line[1]] > 1 else "", text)
    return re.sub(
        r"\b_Z\w+|\$\w+|%[a-z]+\d+", lambda name: f"#{numbers.setdefault(name[0], len(numbers))}", text
    ).split()


def compile_alike(paths):
    return ptx(paths[0]) == ptx(paths[1])


def changed(before, after, pattern, mapped=map):
    """The names of the kernels that differ, or that only one snapshot has."""
    old, new = ({path.name for path in folder.glob(f"{pattern}.cu")} for folder in (before, after))
    if not old | new:
        raise FileNotFoundError(f"no kernel in {before} or {after} matches {pattern!r}")
    has_same_headers = header_tokens(before) == header_tokens(after)
    edited = [name for name in old & new if not has_same_headers or tokens(before / name) != tokens(after / name)]
    print(f"{len(old & new)} kernels are in both snapshots, and {len(edited)} of them have to be compiled")
    verdicts = mapped(compile_alike, [(before / name, after / name) for name in edited])
    return sorted({name for name, is_alike in zip(edited, verdicts, strict=True) if not is_alike} | (old ^ new))


def main():
    parser = argparse.ArgumentParser("python -m tests.snapshot", description=__doc__.splitlines()[0])
    commands = parser.add_subparsers(dest="command", required=True)
    for name, folders in {"write": ["folder"], "compare": ["before", "after"]}.items():
        command = commands.add_parser(name)
        command.add_argument("-k", default="*", help="a pattern over formula.engine.reduction.variant, as in 'dot.*'")
        for folder in folders:
            command.add_argument(folder, type=Path)
    given = parser.parse_args()
    with ProcessPoolExecutor() as pool:
        if given.command == "write":
            write(given.folder, given.k, pool.map)
            return 0
        names = changed(given.before, given.after, given.k, pool.map)
    print("\n".join([*names, f"{len(names)} changed"]))
    return 1 if names else 0


if __name__ == "__main__":
    sys.exit(main())
