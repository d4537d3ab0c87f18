"""What kernels need besides arithmetic: atomics, indirect calls and processor controls."""

from collections.abc import Iterator
from contextlib import contextmanager

from llvmlite import ir

from hotloop._backends.cpu.code import INT32, INT64, Code, Pointer, Value

# MXCSR's flush-to-zero and denormals-are-zero bits. Other processors handle denormals at speed.
_FLUSH_DENORMALS = 0x8040


def load_acquire(word: Pointer) -> Value:
    return Value(word.code, word.code.builder.load_atomic(word.typed, "acquire", 8))


def store_release(word: Pointer, value: Value) -> None:
    word.code.builder.store_atomic(value.raw, word.typed, "release", 8)


def increment(word: Pointer) -> Value:
    """Gives the new value."""
    return word.add_atomically(word.code.integer(1), "acq_rel") + 1


def increment_from(word: Pointer, expected: Value) -> Value:
    """Gives whether the value was `expected`, and so was changed."""
    builder = word.code.builder
    result = builder.cmpxchg(word.typed, expected.raw, (expected + 1).raw, "acq_rel", "acquire")
    return Value(word.code, builder.extract_value(result, 1))


def call(function: Value, *arguments: Value) -> None:
    """The C function at an address, on int64s or addresses."""
    builder = function.code.builder
    signature = ir.FunctionType(ir.VoidType(), [INT64] * len(arguments))
    builder.call(builder.inttoptr(function.raw, signature.as_pointer()), [a.raw for a in arguments])


def pause(code: Code) -> None:
    if code.is_x86:
        code.call("llvm.x86.sse2.pause", ir.VoidType(), [])


@contextmanager
def flushing_denormals(code: Code) -> Iterator[None]:
    """In this thread. Adam's moments decay into denormals, which are slow."""
    if not code.is_x86:
        yield
        return
    slot = code.stack(INT32, 1)

    def set_mode(mode: Value) -> None:
        slot[0] = mode
        code.call("llvm.x86.sse.ldmxcsr", ir.VoidType(), [slot.raw])

    code.call("llvm.x86.sse.stmxcsr", ir.VoidType(), [slot.raw])
    set_mode((previous := slot[0]) | _FLUSH_DENORMALS)
    yield
    set_mode(previous)
