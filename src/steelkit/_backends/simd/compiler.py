"""From LLVM IR to machine code in this process, by way of the cache on disk."""

import functools
import itertools
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import llvmlite
import llvmlite.binding as llvm
import numpy as np

from steelkit import _cache, _debug
from steelkit._backends.simd.target import Target

# Held while anything is emitted or compiled, and across fork, so that a child never inherits
# LLVM halfway through a job.
lock = threading.RLock()
os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)

_unused_libraries: list[Any] = []  # unloaded by the next `load`, under the lock
_library_numbers = itertools.count()

# NumPy computes some constants, and the entry reads Python's objects.
_TOOLCHAIN = repr(
    (llvmlite.__version__, llvm.llvm_version_info, np.__version__, sys.version, sys.abiflags)
)


class Source(NamedTuple):
    name: str  # of the function that the IR defines
    text: str
    scratch_bytes: int


@dataclass(frozen=True)
class Compiled:
    """The code stays at its address for as long as this object lives."""

    address: int
    scratch_bytes: int


def load(identity: str, target: Target, emit: Callable[[], Source]) -> Compiled:
    """The function that `emit` writes. `identity` is all that it depends on outside this package.

    Emitting takes longer than loading, so it is left out if the cache has the code.
    """
    started = time.perf_counter()
    key = _cache.key_for(identity, target.triple, target.cpu, target.features, _TOOLCHAIN)
    with lock:
        entry = _cache.read(key)
        action = "compile" if entry is None else "load"
        if entry is None:
            name, text, scratch_bytes = emit()
            code = machine(target).emit_object(optimise(text, target))
            _cache.write(key, entry := f"{name} {scratch_bytes} ".encode() + code)
        symbol, size, code = entry.split(b" ", 2)
        name = symbol.decode()
        builder = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
        library = builder.export_symbol(name).link(_linker(), f"steelkit{next(_library_numbers)}")
        compiled = Compiled(int(library[name]), int(size))
        weakref.finalize(compiled, _unused_libraries.append, library).atexit = False
        while _unused_libraries:
            _unused_libraries.pop().close()
    _debug.log(_debug.PLANS, f"{action} {name} in {(time.perf_counter() - started) * 1e3:.0f} ms")
    if _debug.enabled(_debug.SOURCE):
        _debug.log(_debug.SOURCE, f"source of {name}:\n{emit().text}")
    return compiled


def optimise(source: str, target: Target) -> Any:
    module = llvm.parse_assembly(source)
    module.triple, module.data_layout = target.triple, str(machine(target).target_data)
    module.verify()
    # Kernels are vectorised and unrolled as written. These passes make them as fast as LLVM's
    # whole O2 pipeline does, in a fifth of its time.
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    passes.add_loop_rotate_pass()
    options = llvm.create_pipeline_tuning_options(speed_level=2)
    passes.run(module, llvm.create_pass_builder(machine(target), options))
    return module


@functools.cache
def machine(target: Target) -> Any:
    _initialise()
    return llvm.Target.from_triple(target.triple).create_target_machine(
        cpu=target.cpu, features=target.features, opt=2, reloc="pic", codemodel="small"
    )


@functools.cache
def _initialise() -> None:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()


@functools.cache
def _linker() -> Any:
    """JITLink maps a kernel in one piece. The default linker may put constants too far away."""
    _initialise()
    return llvm.create_lljit_compiler(use_jit_link=True)
