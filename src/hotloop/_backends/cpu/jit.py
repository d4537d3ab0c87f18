"""From LLVM IR to a function in memory, through the disk cache."""

import ctypes
import functools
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
_FUNCTION = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_void_p)

# Code is never unloaded. Sizes are arguments, so a process needs few distinct kernels.
_engines: list[Any] = []


@functools.cache
def function(kernel: Kernel, argument_names: tuple[str, ...], target: Target) -> Any:
    """To call from Python, with its packed arguments and the address of a `CHUNK`."""
    return _FUNCTION(kernel_address(kernel, argument_names, target))


@functools.cache
def kernel_address(kernel: Kernel, argument_names: tuple[str, ...], target: Target) -> int:
    def build() -> bytes:
        machine = target_machine(target.processor)
        module = optimized(kernel_ir(kernel, argument_names, target), machine)
        return bytes(machine.emit_object(module))

    with forks.llvm_lock:
        versions = llvmlite.__version__, sources_digest(*_SOURCE_FOLDERS)
        object_code = cached("cpu", repr((kernel, argument_names, target, versions)), build)
        engine = llvm.create_mcjit_compiler(
            llvm.parse_assembly(""), target_machine(target.processor)
        )
        engine.add_object_file(llvm.ObjectFileRef.from_data(object_code))
        engine.finalize_object()
        _engines.append(engine)
        return int(engine.get_function_address("kernel"))


def kernel_ir(kernel: Kernel, argument_names: tuple[str, ...], target: Target) -> str:
    code = Code(target, argument_names)
    kernel.emit(code)
    return code.finish()


def target_machine(processor: Processor) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(processor.triple).create_target_machine(
        processor.model, processor.features, opt=2, codemodel="jitdefault", jit=True
    )


def optimized(source: str, machine: Any) -> Any:
    module = llvm.parse_assembly(source)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    # The kernels are vectorised and unrolled as they are written.
    tuning = llvm.create_pipeline_tuning_options(speed_level=2)
    tuning.loop_vectorization = tuning.slp_vectorization = tuning.loop_unrolling = False
    builder = llvm.create_pass_builder(machine, tuning)
    builder.getModulePassManager().run(module, builder)
    return module
