"""Compiles LLVM modules for the host. That takes less time than a disk cache would save, so there is none."""

import ctypes
import os
import sys
import threading
from functools import lru_cache
from typing import Any

import llvmlite.binding as llvm

from ...codegen.cpu.processor import Processor

_SIGNATURE = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)
_compiling = threading.RLock()
if sys.platform != "win32":  # a forked process would never see another thread release llvmlite's own lock
    os.register_at_fork(
        before=_compiling.acquire, after_in_parent=_compiling.release, after_in_child=_compiling.release
    )


@lru_cache(maxsize=1)
def host() -> Processor:
    with _compiling:
        return Processor(llvm.get_process_triple(), llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten())


class Kernel:
    """A module's function `run`. A call releases the GIL, and the code is freed with this object."""

    def __init__(self, source: str, processor: Processor) -> None:
        with _compiling:
            self._engine = llvm.create_mcjit_compiler(*_optimised(source, processor))
            self._engine.finalize_object()
            self.address: int = self._engine.get_function_address("run")
        self.run = _SIGNATURE(self.address)  # for a function of two words. A reduction's is called by threads.py


def assembly(source: str, processor: Processor) -> str:
    """The module's code for any processor."""
    with _compiling:
        module, machine = _optimised(source, processor)
        return str(machine.emit_assembly(module))


def _optimised(source: str, processor: Processor) -> tuple[Any, Any]:
    """The module and its target. The loops are written as they should be: more passes only take longer."""
    _initialise()
    target = llvm.Target.from_triple(processor.triple)
    machine = target.create_target_machine(processor.name, processor.features, opt=1, jit=True)
    module = llvm.parse_assembly(source, llvm.create_context())  # the global context would keep every constant
    module.triple, module.data_layout = processor.triple, str(machine.target_data)
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_dead_code_elimination_pass()
    passes.add_simplify_cfg_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    return module, machine


@lru_cache(maxsize=1)
def _initialise() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
