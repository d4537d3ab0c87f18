"""A small language for writing LLVM vector code: values with operators, pointers and loops.

Every kernel is `void kernel(int64 *arguments, Chunk *chunk)`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from llvmlite import ir

from hotloop._backends.cpu.machine import Target
from hotloop._backends.cpu.records import CHUNK
from hotloop._backends.records import field_offset

INT1, INT8, INT32, INT64 = map(ir.IntType, (1, 8, 32, 64))
FLOAT32, FLOAT64 = ir.FloatType(), ir.DoubleType()
_POINTER = ir.PointerType()
# Contraction alone: other fast-math flags would lose NaN.
_FLOAT_FLAGS = ("contract",)


def _element(kind: ir.Type) -> ir.Type:
    return kind.element if isinstance(kind, ir.VectorType) else kind


def _mangled(kind: ir.Type) -> str:
    return (
        f"v{kind.count}{_mangled(kind.element)}"
        if isinstance(kind, ir.VectorType)
        else str(kind.intrinsic_name)
    )


def _binary(
    for_floats: str, for_integers: str, reflected: bool = False
) -> Callable[[Value, Any], Value]:
    def operator(self: Value, other: Any) -> Value:
        left, right = self.code.alike(*((other, self) if reflected else (self, other)))
        builder = self.code.builder
        if left.is_float:
            return Value(
                self.code, getattr(builder, for_floats)(left.raw, right.raw, flags=_FLOAT_FLAGS)
            )
        return Value(self.code, getattr(builder, for_integers)(left.raw, right.raw))

    return operator


def _comparison(symbol: str) -> Callable[[Value, Any], Value]:
    def operator(self: Value, other: Any) -> Value:
        left, right = self.code.alike(self, other)
        builder = self.code.builder
        compare = builder.fcmp_ordered if left.is_float else builder.icmp_signed
        return Value(self.code, compare(symbol, left.raw, right.raw))

    return operator


class Value:
    """A scalar or a vector. Numbers and scalars are spread to match the other operand."""

    def __init__(self, code: Code, raw: ir.Value) -> None:
        self.code = code
        self.raw = raw

    @property
    def lanes(self) -> int:
        """0 for a scalar."""
        return int(self.raw.type.count) if isinstance(self.raw.type, ir.VectorType) else 0

    @property
    def element(self) -> ir.Type:
        return _element(self.raw.type)

    @property
    def is_float(self) -> bool:
        return not isinstance(self.element, ir.IntType)

    __add__, __radd__ = _binary("fadd", "add"), _binary("fadd", "add", True)
    __sub__, __rsub__ = _binary("fsub", "sub"), _binary("fsub", "sub", True)
    __mul__, __rmul__ = _binary("fmul", "mul"), _binary("fmul", "mul", True)
    __truediv__, __rtruediv__ = _binary("fdiv", ""), _binary("fdiv", "", True)
    __floordiv__, __mod__ = _binary("", "udiv"), _binary("", "urem")
    __and__, __or__, __xor__ = _binary("", "and_"), _binary("", "or_"), _binary("", "xor")
    __lshift__, __rshift__ = _binary("", "shl"), _binary("", "lshr")
    __lt__, __le__, equals = _comparison("<"), _comparison("<="), _comparison("==")
    __gt__, __ge__ = _comparison(">"), _comparison(">=")

    def multiply_rounded(self, other: Value) -> Value:
        """Never fused with an addition, which would make a * a - b * b negative for a == b."""
        return Value(self.code, self.code.builder.fmul(self.raw, other.raw))

    def __neg__(self) -> Value:
        return Value(self.code, self.code.builder.fneg(self.raw))

    def __invert__(self) -> Value:
        return Value(self.code, self.code.builder.not_(self.raw))

    def __abs__(self) -> Value:
        return self.code.intrinsic("fabs", self)

    def is_nan(self) -> Value:
        return Value(self.code, self.code.builder.fcmp_unordered("uno", self.raw, self.raw))

    def bit_length(self) -> Value:
        """Of an int64."""
        return 64 - self.code.call("llvm.ctlz.i64", INT64, [self.raw, INT1(0)])

    def trailing_zeros(self) -> Value:
        """Of an int64 that is not zero."""
        return self.code.call("llvm.cttz.i64", INT64, [self.raw, INT1(1)])

    def bits(self) -> Value:
        """A comparison of vectors as an int64, with a bit for each lane."""
        narrow = self.code.builder.bitcast(self.raw, ir.IntType(self.lanes))
        return Value(self.code, self.code.builder.zext(narrow, INT64))

    def cast(self, instruction: str, element: ir.Type) -> Value:
        """`instruction` is LLVM's: zext, sitofp, bitcast and so on."""
        kind = ir.VectorType(element, self.lanes) if self.lanes else element
        return Value(self.code, getattr(self.code.builder, instruction)(self.raw, kind))

    def to_float(self, element: ir.Type) -> Value:
        """From an unsigned integer, or a float of either size."""
        widening = "fpext" if element == FLOAT64 else "fptrunc"
        return self.cast(widening if self.is_float else "uitofp", element)

    def spread(self, lanes: int) -> Value:
        if self.lanes == lanes:
            return self
        empty = ir.Constant(ir.VectorType(self.element, lanes), ir.Undefined)
        single = Value(self.code, self.code.builder.insert_element(empty, self.raw, INT32(0)))
        return single.shuffle(single, [0] * lanes)

    def shuffle(self, other: Value, picks: Sequence[int]) -> Value:
        pattern = ir.Constant(ir.VectorType(INT32, len(picks)), list(picks))
        return Value(self.code, self.code.builder.shuffle_vector(self.raw, other.raw, pattern))

    def interleave(self, other: Value) -> tuple[Value, Value]:
        """The first halves of the two, lane by lane, and the second halves."""
        lanes = self.lanes
        picks = [index // 2 + index % 2 * lanes for index in range(2 * lanes)]
        return self.shuffle(other, picks[:lanes]), self.shuffle(other, picks[lanes:])

    def joined(self, other: Value) -> Value:
        return self.shuffle(other, range(2 * self.lanes))

    def halves(self) -> tuple[Value, Value]:
        half = self.lanes // 2
        return self.shuffle(self, range(half)), self.shuffle(self, range(half, self.lanes))

    def opaque(self) -> Value:
        """The same float, but LLVM no longer knows where it came from."""
        return self.code.intrinsic("arithmetic.fence", self)

    def lane(self, index: int) -> Value:
        return Value(self.code, self.code.builder.extract_element(self.raw, INT32(index)))

    def reduce(self, combine: Callable[[Value, Value], Value]) -> Value:
        """All lanes combined, in every lane."""
        value, distance = self, self.lanes // 2
        while distance:
            partner = value.shuffle(value, [index ^ distance for index in range(self.lanes)])
            value, distance = combine(value, partner), distance // 2
        return value


def larger(a: Value, b: Value) -> Value:
    """NaN wins."""
    return a.code.where((b > a) | b.is_nan(), b, a)


class Pointer:
    """Offsets count elements."""

    def __init__(self, code: Code, raw: ir.Value, element: ir.Type) -> None:
        self.code = code
        self.raw = raw
        self.element = element
        self._alignment = 1 if element == INT8 else 4

    def __add__(self, offset: Value | int) -> Pointer:
        index = [self.code.integer(offset).raw]
        moved = self.code.builder.gep(self.raw, index, source_etype=self.element)
        return Pointer(self.code, moved, self.element)

    def __getitem__(self, offset: Value | int) -> Value:
        return self._load(offset, self.element)

    def __setitem__(self, offset: Value | int, value: Value) -> None:
        """Store a scalar, or a whole vector from there on."""
        self.code.builder.store(value.raw, (self + offset).raw, align=self._alignment)

    def store_streaming(self, value: Value) -> None:
        """Past the caches, to an aligned place. Other cores see it after an atomic operation."""
        builder = self.code.builder
        store = builder.store(value.raw, self.raw, align=value.lanes * self.code.itemsize)
        store.set_metadata("nontemporal", builder.module.add_metadata([INT32(1)]))

    def vector(self, offset: Value | int = 0, lanes: int | None = None) -> Value:
        return self._load(offset, ir.VectorType(self.element, lanes or self.code.lanes))

    def _load(self, offset: Value | int, kind: ir.Type) -> Value:
        address = (self + offset).raw
        return Value(self.code, self.code.builder.load(address, align=self._alignment, typ=kind))

    def masked_vector(self, mask: Value, step: int = 1) -> Value:
        """Lanes outside `mask` are zero, and their memory is not touched."""
        if step != 1:
            return self.gathered(self._steps(step), mask)
        return self._masked_load("load", self.raw, mask)

    def gathered(self, offsets: Value, mask: Value) -> Value:
        """As `masked_vector`, with an offset for each lane."""
        return self._masked_load("gather", self._places(offsets), mask)

    def _masked_load(self, name: str, places: ir.Value, mask: Value) -> Value:
        kind = ir.VectorType(self.element, self.code.lanes)
        arguments = [places, INT32(self._alignment), mask.raw, ir.Constant(kind, None)]
        return self._masked(name, kind, places, kind, arguments)

    def store_masked(self, value: Value, mask: Value, step: int = 1) -> None:
        name = "store" if step == 1 else "scatter"
        places = self.raw if step == 1 else self._places(self._steps(step))
        arguments = [value.raw, places, INT32(self._alignment), mask.raw]
        self._masked(name, value.raw.type, places, ir.VoidType(), arguments)

    def _masked(
        self, name: str, kind: ir.Type, places: ir.Value, result: ir.Type, arguments: list[ir.Value]
    ) -> Value:
        pointers = f"v{self.code.lanes}p0" if isinstance(places.type, ir.VectorType) else "p0"
        return self.code.call(f"llvm.masked.{name}.{_mangled(kind)}.{pointers}", result, arguments)

    def _steps(self, step: int) -> Value:
        return self.code.columns(self.code.integer(0)).cast("zext", INT64) * step

    def _places(self, offsets: Value) -> ir.Value:
        """Each lane's address."""
        itemsize = {FLOAT32: 4, FLOAT64: 8}[self.element]
        return (offsets * itemsize + self.address).cast("inttoptr", _POINTER).raw

    @property
    def address(self) -> Value:
        return Value(self.code, self.code.builder.ptrtoint(self.raw, INT64))

    @property
    def typed(self) -> ir.Value:
        """For llvmlite's atomic operations, which take no opaque pointer."""
        return self.code.builder.inttoptr(self.address.raw, self.element.as_pointer())

    def add_atomically(self, amount: Value, order: str = "monotonic") -> Value:
        """Returns the value before."""
        return Value(self.code, self.code.builder.atomic_rmw("add", self.typed, amount.raw, order))

    def prefetch(self, to_write: bool = False) -> None:
        """Any address will do. Owning a cache line that another core has read costs a miss."""
        keep_close, data = INT32(3), INT32(1)
        arguments = [self.raw, INT32(int(to_write)), keep_close, data]
        self.code.call("llvm.prefetch.p0", ir.VoidType(), arguments)


class Record:
    """The record at an address, whose fields are int64 or float64."""

    def __init__(self, code: Code, address: Value, dtype: np.dtype[np.void]) -> None:
        self.address, self._code, self._dtype = address, code, dtype

    def field(self, name: str) -> Pointer:
        element = FLOAT64 if self._dtype[name].base == np.float64 else INT64
        return self._code.pointer(self.address + field_offset(self._dtype, name), element)

    def __getitem__(self, name: str) -> Value:
        return self.field(name)[0]

    def __setitem__(self, name: str, value: Value) -> None:
        self.field(name)[0] = value


class Variable:
    """A value that changes in a loop. LLVM keeps it in a register."""

    def __init__(self, code: Code, initial: Value) -> None:
        self._code = code
        self._kind = initial.raw.type
        self._slot = code.stack(self._kind, 1).raw
        self.value = initial

    @property
    def value(self) -> Value:
        return Value(self._code, self._code.builder.load(self._slot, typ=self._kind))

    @value.setter
    def value(self, value: Value) -> None:
        self._code.builder.store(value.raw, self._slot)


class Code:
    """One kernel under construction."""

    def __init__(self, target: Target, argument_names: Iterable[str]) -> None:
        self.lanes = target.lanes
        self.itemsize = target.itemsize
        self.tile_widths = target.tile_widths
        self.is_x86 = target.processor.triple.startswith("x86_64")
        self.real = FLOAT32 if target.itemsize == 4 else FLOAT64
        self._module = ir.Module()
        signature = ir.FunctionType(ir.VoidType(), [_POINTER, _POINTER])
        function = ir.Function(self._module, signature, "kernel")
        function.attributes.add("nounwind")
        self._entry = ir.IRBuilder(function.append_basic_block())
        self._body = function.append_basic_block()
        self.builder = ir.IRBuilder(self._body)
        self._chunk = Pointer(self, function.args[1], INT8)
        # Loaded up front: inside a loop, LLVM could not prove that no store changes them.
        table = Pointer(self, function.args[0], INT64)
        self._arguments = {name: table[index] for index, name in enumerate(argument_names)}
        self.rows = self.chunk("rows")[0]
        self._tensor_row = self.chunk("tensor_row")[0]

    def finish(self) -> str:
        self._entry.branch(self._body)
        self.builder.ret_void()
        return str(self._module)

    def argument(self, name: str) -> Value:
        return self._arguments[name]

    def number(self, name: str) -> Value:
        """A float argument."""
        return self.argument(name).cast("bitcast", FLOAT64)

    def pointer(self, address: str | Value, element: ir.Type | None = None) -> Pointer:
        """An argument, or a loaded address, as a pointer; by default to real numbers."""
        value = self.argument(address) if isinstance(address, str) else address
        return Pointer(self, self.builder.inttoptr(value.raw, _POINTER), element or self.real)

    def tensor(self, name: str, stride: str = "stride") -> Pointer:
        """A tensor argument, from the chunk's first row."""
        return self.pointer(name) + self._tensor_row * self.argument(stride)

    def pixel_offset(self, row: Value, pixel: Value | None = None) -> Value:
        """Where a row's pixel starts in a tensor argument."""
        start = row * self.argument("stride")
        return start if pixel is None else start + pixel * self.argument("pixel_stride")

    def chunk(self, field: str) -> Pointer:
        element = FLOAT64 if CHUNK[field].base == np.float64 else INT64
        return Pointer(self, (self._chunk + field_offset(CHUNK, field)).raw, element)

    def stack(self, element: ir.Type, count: int) -> Pointer:
        slot = self._entry.alloca(element, count)
        slot.type, slot.align = _POINTER, 64
        return Pointer(self, slot, element)

    def constant(self, value: float, element: ir.Type, lanes: int = 0) -> Value:
        with np.errstate(over="ignore"):
            value = float(np.float32(value)) if element == FLOAT32 else value
        return Value(self, ir.Constant(element, value)).spread(lanes)

    def integer(self, value: Value | int) -> Value:
        return value if isinstance(value, Value) else self.constant(value, INT64)

    def boolean(self, value: bool) -> Value:
        return self.constant(value, INT1)

    def real_vector(self, value: float) -> Value:
        return self.constant(value, self.real, self.lanes)

    def columns(self, first: Value) -> Value:
        """The column number of each lane, as int32."""
        lanes = ir.Constant(ir.VectorType(INT32, self.lanes), list(range(self.lanes)))
        return Value(self, lanes) + first.cast("trunc", INT32)

    def inside(self, first: Value) -> Value:
        """Which lanes lie within the argument `width`."""
        return self.columns(first) < self.argument("width").cast("trunc", INT32)

    def lane_mask(self, bits: Value) -> Value:
        """Which lanes have their bit set in an integer."""
        narrow = self.builder.trunc(bits.raw, ir.IntType(self.lanes))
        return Value(self, self.builder.bitcast(narrow, ir.VectorType(INT1, self.lanes)))

    def alike(self, *operands: Any) -> list[Value]:
        values = [operand for operand in operands if isinstance(operand, Value)]
        lanes, element = max(value.lanes for value in values), values[0].element
        return [
            operand.spread(lanes)
            if isinstance(operand, Value)
            else self.constant(operand, element, lanes)
            for operand in operands
        ]

    def where(self, condition: Value, if_true: Any, if_false: Any) -> Value:
        a, b = (
            value.spread(value.lanes or condition.lanes) for value in self.alike(if_true, if_false)
        )
        return Value(self, self.builder.select(condition.raw, a.raw, b.raw))

    def intrinsic(self, name: str, *operands: Any) -> Value:
        """An LLVM intrinsic whose operands and result have one type."""
        raws = [value.raw for value in self.alike(*operands)]
        return self.call(f"llvm.{name}.{_mangled(raws[0].type)}", raws[0].type, raws)

    def call(self, name: str, result: ir.Type, arguments: Sequence[ir.Value]) -> Value:
        if name not in self._module.globals:
            signature = ir.FunctionType(result, [argument.type for argument in arguments])
            ir.Function(self._module, signature, name)
        return Value(self, self.builder.call(self._module.globals[name], arguments))

    @contextmanager
    def loop(self, start: Value | int, stop: Value | int, step: Value | int = 1) -> Iterator[Value]:
        """As `range`."""
        index = Variable(self, self.integer(start))
        with self.repeat_while(lambda: index.value < stop):
            current = index.value
            yield current
            index.value = current + step

    @contextmanager
    def repeat_while(self, condition: Callable[[], Value]) -> Iterator[None]:
        builder = self.builder
        test, body, done = (builder.append_basic_block() for _ in range(3))
        builder.branch(test)
        builder.position_at_end(test)
        builder.cbranch(condition().raw, body, done)
        builder.position_at_end(body)
        yield
        builder.branch(test)
        builder.position_at_end(done)

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        with self.builder.if_then(condition.raw):
            yield

    @contextmanager
    def each_pixel(self) -> Iterator[tuple[Value, Value]]:
        """Each row of the chunk, and each of its pixels."""
        with self.loop(0, self.rows) as row, self.loop(0, self.argument("pixels")) as pixel:
            yield row, pixel

    @contextmanager
    def each_vector(self) -> Iterator[Value]:
        """The first column of each vector in a row, up to the argument `padded`."""
        with self.loop(0, self.argument("padded"), self.lanes) as column:
            yield column
