"""What the thread loop needs and Numba lacks: raw addresses, atomics and processor controls."""

import platform
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

_INT32, _INT64 = ir.IntType(32), ir.IntType(64)
_IS_X86 = platform.machine().lower() in ("x86_64", "amd64")
# MXCSR's flush-to-zero and denormals-are-zero bits. Other processors handle denormals at speed.
_FLUSH_DENORMALS = 0x8040


def _typed(signature: Any, body: Callable[..., Any]) -> tuple[Any, Any]:
    return signature, lambda context, builder, _, arguments: body(builder, *arguments)


def _word(builder: Any, address: Any) -> Any:
    return builder.inttoptr(address, _INT64.as_pointer())


def _call_llvm(builder: Any, name: str, *arguments: Any) -> None:
    signature = ir.FunctionType(ir.VoidType(), [argument.type for argument in arguments])
    builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def record_reader(dtype: np.dtype[Any]) -> Any:
    """A function from an address to the record there, by reference."""
    record = numba.from_dtype(dtype)

    def at(typing_context: Any, address: Any) -> tuple[Any, Any]:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return builder.inttoptr(arguments[0], context.get_value_type(record))

        return record(types.int64), generate

    return intrinsic(at)


@intrinsic
def table_at(typing_context: Any, address: Any) -> tuple[Any, Any]:
    return _typed(types.CPointer(types.int64)(types.int64), _word)


@intrinsic
def floats_at(typing_context: Any, address: Any) -> tuple[Any, Any]:
    def body(builder: Any, address: Any) -> Any:
        return builder.inttoptr(address, ir.DoubleType().as_pointer())

    return _typed(types.CPointer(types.float64)(types.int64), body)


@intrinsic
def load_acquire(typing_context: Any, address: Any) -> tuple[Any, Any]:
    def body(builder: Any, address: Any) -> Any:
        return builder.load_atomic(_word(builder, address), "acquire", 8)

    return _typed(types.int64(types.int64), body)


@intrinsic
def store_release(typing_context: Any, address: Any, value: Any) -> tuple[Any, Any]:
    def body(builder: Any, address: Any, value: Any) -> None:
        builder.store_atomic(value, _word(builder, address), "release", 8)

    return _typed(types.void(types.int64, types.int64), body)


@intrinsic
def increment(typing_context: Any, address: Any) -> tuple[Any, Any]:
    """Returns the new value."""

    def body(builder: Any, address: Any) -> Any:
        previous = builder.atomic_rmw("add", _word(builder, address), _INT64(1), "acq_rel")
        return builder.add(previous, _INT64(1))

    return _typed(types.int64(types.int64), body)


@intrinsic
def increment_from(typing_context: Any, address: Any, expected: Any) -> tuple[Any, Any]:
    """Returns whether the value was `expected`, and so was changed."""

    def body(builder: Any, address: Any, expected: Any) -> Any:
        following = builder.add(expected, _INT64(1))
        result = builder.cmpxchg(_word(builder, address), expected, following, "acq_rel", "acquire")
        return builder.extract_value(result, 1)

    return _typed(types.boolean(types.int64, types.int64), body)


@intrinsic
def call(typing_context: Any, function: Any, first: Any, second: Any) -> tuple[Any, Any]:
    """Call the C function at an address. One that takes fewer arguments ignores the rest."""

    def body(builder: Any, function: Any, *arguments: Any) -> None:
        signature = ir.FunctionType(ir.VoidType(), [_INT64, _INT64])
        builder.call(builder.inttoptr(function, signature.as_pointer()), arguments)

    return _typed(types.void(types.int64, types.int64, types.int64), body)


@intrinsic
def pause(typing_context: Any) -> tuple[Any, Any]:
    def body(builder: Any) -> None:
        if _IS_X86:
            _call_llvm(builder, "llvm.x86.sse2.pause")

    return _typed(types.void(), body)


def _swap_float_mode(builder: Any, change: Callable[[Any], Any]) -> Any:
    if not _IS_X86:
        return _INT32(0)
    slot = cgutils.alloca_once(builder, _INT32)
    _call_llvm(builder, "llvm.x86.sse.stmxcsr", slot)
    previous = builder.load(slot)
    builder.store(change(previous), slot)
    _call_llvm(builder, "llvm.x86.sse.ldmxcsr", slot)
    return previous


@intrinsic
def flush_denormals(typing_context: Any) -> tuple[Any, Any]:
    """Returns the thread's previous mode. Adam's moments decay into denormals, which are slow."""

    def body(builder: Any) -> Any:
        return _swap_float_mode(builder, lambda mode: builder.or_(mode, _INT32(_FLUSH_DENORMALS)))

    return _typed(types.int32(), body)


@intrinsic
def restore_float_mode(typing_context: Any, mode: Any) -> tuple[Any, Any]:
    def body(builder: Any, mode: Any) -> None:
        _swap_float_mode(builder, lambda current: mode)

    return _typed(types.void(types.int32), body)
