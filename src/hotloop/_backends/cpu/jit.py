"""From LLVM IR to a function in memory, through the disk cache."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import llvmlite
import llvmlite.binding as llvm

from hotloop._backends import forks
from hotloop._backends.cache import cached, sources_digest
from hotloop._backends.cpu.code import Code
from hotloop._backends.cpu.kernel import Kernel
from hotloop._backends.cpu.machine import Processor, Target

_FOLDER = Path(__file__).parent
_SOURCE_FOLDERS = (_FOLDER, _FOLDER / "matrix", _FOLDER.parent, _FOLDER.parent.parent / "_graph")

# Code is never unloaded. Sizes are arguments, so a process needs few distinct kernels.
_engines: list[Any] = []


@functools.cache
def kernel_address(kernel: Kernel, argument_names: tuple[str, ...], target: Target) -> int:
    key = repr((kernel, argument_names, target.itemsize))
    return load(
        key, target.processor, lambda: (kernel_ir(kernel, argument_names, target), "kernel")
    )


def kernel_ir(kernel: Kernel, argument_names: tuple[str, ...], target: Target) -> str:
    code = Code(target, argument_names)
    kernel.emit(code)
    return code.finish()


def load(key: str, processor: Processor, write: Callable[[], tuple[str, str]]) -> int:
    """The address of a function. `write` gives its module's IR and its name, on a cache miss."""

    def build() -> bytes:
        machine = target_machine(processor)
        return bytes(machine.emit_object(optimized(*write(), machine)))

    with forks.llvm_lock:
        full_key = repr((key, processor, llvmlite.__version__, sources_digest(*_SOURCE_FOLDERS)))
        object_code = cached("cpu", full_key, build)
        engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), target_machine(processor))
        engine.add_object_file(llvm.ObjectFileRef.from_data(object_code))
        engine.finalize_object()
        _engines.append(engine)
        return int(engine.get_function_address("kernel"))


def target_machine(processor: Processor) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(processor.triple).create_target_machine(
        processor.model, processor.features, opt=2, codemodel="jitdefault", jit=True
    )


def optimized(source: str, entry: str, machine: Any) -> Any:
    """The module, with `entry` as its only public function, named "kernel"."""
    module = llvm.parse_assembly(source)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    for value in (*module.functions, *module.global_variables):
        if value.name == entry:
            value.name = "kernel"
        elif not value.is_declaration:
            value.linkage = llvm.Linkage.internal
    module.verify()
    # The kernels are vectorised and unrolled as they are written.
    tuning = llvm.create_pipeline_tuning_options(speed_level=2)
    tuning.loop_vectorization = tuning.slp_vectorization = tuning.loop_unrolling = False
    builder = llvm.create_pass_builder(machine, tuning)
    builder.getModulePassManager().run(module, builder)
    return module
