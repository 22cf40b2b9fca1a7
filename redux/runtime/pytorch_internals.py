"""Every private PyTorch name that redux uses, each with the reason why no public one serves.

They are looked up when they are called, so `import redux` works on a PyTorch that has lost one.
"""

import operator
from contextlib import AbstractContextManager
from types import CodeType
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

# Tracing and function transforms


def is_transformed() -> bool:
    """Whether `torch.func` or forward-mode AD is active. Their tensors need derivatives without `requires_grad`."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def outside_transforms() -> AbstractContextManager[Any]:
    """Suspends `torch.func`, whose wrapped tensors have no storage, for work that needs to read plain ones."""
    return torch._C._DisableFuncTorch()


def with_forward_gradients() -> AbstractContextManager[Any]:
    """PyTorch turns forward mode off inside a `jvp`, so a nested forward derivative would be 0 without this."""
    return forward_ad._set_fwd_grad_enabled(True)


def has_dispatch_mode() -> bool:
    """Whether a mode, such as a tracer's, intercepts operators. It would not see a kernel launched behind its back."""
    return torch._C._len_torch_dispatch_stack() > 0


# Dynamo


def never_compile_from(code: CodeType) -> None:
    """Dynamo starts no graph in this function or below it, but still inlines it into a caller's graph.

    `torch.compiler.disable` would forbid the inlining too, and so break the caller's graph.
    """
    from torch._C._dynamo.eval_frame import _FrameAction, _FrameExecStrategy, set_code_exec_strategy

    set_code_exec_strategy(code, _FrameExecStrategy(_FrameAction.SKIP, _FrameAction.SKIP))


def break_graph() -> None:
    """Dynamo gives up on the call that it is inlining, and Python makes it. `torch.compiler` has no name for this."""
    torch._dynamo.graph_break()


def keep_order_of_matmul() -> None:
    """Add `@` to Dynamo's table of reflected operators, and restart the trace if it was missing.

    Without that row, `K @ v` reaches `__torch_function__` as `matmul(v, K)`, which cannot be told from `v @ K`.
    """
    from torch._dynamo.exc import RestartAnalysis
    from torch._dynamo.variables.builtin import BUILTIN_TO_TENSOR_RFN_MAP

    if operator.matmul not in BUILTIN_TO_TENSOR_RFN_MAP:
        BUILTIN_TO_TENSOR_RFN_MAP.update(dict.fromkeys((operator.matmul, operator.imatmul), Tensor.__rmatmul__))
        raise RestartAnalysis(restart_reason="the order of the operands of @")


# Tensors


def is_view(tensor: Tensor) -> bool:
    """Custom functions and operators must not return views, and cloning every result would cost a copy."""
    return tensor._is_view()


def edit_count(tensor: Tensor) -> int:
    """It rises with each in-place edit, so what was derived from a tensor can be reused without comparing values."""
    return tensor._version


# CUDA


def is_bad_fork() -> bool:
    """Whether the parent of this forked process had initialised CUDA. The public way to find out is to fail."""
    is_bad: bool = torch.cuda._is_in_bad_fork()
    return is_bad


def enter_device(index: int) -> int:
    """Makes a device current, and returns the one before. `torch.cuda.device` does so at several times the cost."""
    return torch.cuda._exchange_device(index)


def leave_device(before: int) -> None:
    """Goes back, and unlike `torch.cuda.set_device` creates no context on a GPU that the program has not used."""
    torch.cuda._maybe_exchange_device(before)


def raw_stream(index: int) -> int:
    """The current stream's handle. `torch.cuda.current_stream` builds an object for it, which small calls feel."""
    return torch._C._cuda_getCurrentRawStream(index)
