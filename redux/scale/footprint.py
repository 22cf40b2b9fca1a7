"""The largest chunks of a problem that fit a memory budget."""

import torch

from ..formulas.reductions import Reduction
from ..formulas.variables import variables
from ..runtime.backend import PADDING, Backend, Memory
from ..runtime.problem import Options, Problem, Spec

_ROUNDING_BYTES = 2**23  # what a device's allocator adds to large blocks, and the kernels' lists of tasks
_STATES = 12  # copies of a row's state: the total so far, the chunk's, and what joining or sorting the two takes
_MOST_BYTES = 2**29  # of a chunk's inputs: more would gain no speed, and nothing overlaps the first chunk's copy


def chunk_sizes(
    reduction: Reduction, problem: Problem, options: Options, backend: Backend, device: torch.device, budget: int
) -> Spec:
    """The sizes of a chunk that fits `budget` bytes. Raises if even the smallest does not.

    It halves the batches first, which copies nothing twice, and then whichever of the rows and columns saves more.
    """
    chunk = problem.spec
    stored = {node: problem.tensors[node.data[0]] for node in variables(*reduction.terms)}
    copied = Memory.of_points({node: node.size * tensor.element_size() for node, tensor in stored.items()})
    dtype = chunk.dtype
    converted = {node: node.size * dtype.itemsize for node, tensor in stored.items() if tensor.dtype != dtype}
    state_bytes = reduction.width * 16 * (chunk.k if reduction.kind == "smallest" else 1)
    others = Memory(row=_STATES * state_bytes, fixed=0 if device.type == "cpu" else _ROUNDING_BYTES)
    always = [copied, copied, Memory.of_points(converted), others]  # one chunk arrives while another is in use
    passes = backend.footprint(reduction, chunk, options)

    def needed(spec: Spec) -> float:
        return max(sum(part.bytes_for(spec) for part in (*always, *own)) for own in passes)

    while needed(chunk) > budget or copied.bytes_for(chunk) > _MOST_BYTES or chunk.pairs > backend.most_streamed_pairs:
        axes = ["batches"] if chunk.batches > 1 else [a for a in ("columns", "rows") if getattr(chunk, a) > PADDING]
        if not axes:
            break
        chunk = min((chunk._replace(**{axis: -(-getattr(chunk, axis) // 2)}) for axis in axes), key=needed)
    if needed(chunk) > budget:
        raise ValueError(f"memory={budget:,} is too little: this reduction needs {round(needed(chunk)) + 1:,} bytes")
    return chunk
