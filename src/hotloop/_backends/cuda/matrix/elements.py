"""The calls of elements.cuh."""

from hotloop._backends import tasks
from hotloop._backends.cuda.limits import THREADS
from hotloop._backends.cuda.matrix.call import MOST_BLOCKS, Call, Function, Struct, null
from hotloop._backends.view import Shape, View, copy_axes

_HEADER = "elements.cuh"
_MAP_BYTES_A_BLOCK = 32 * THREADS  # as `kElementsAThread`
_COPY_TILE_BITS = 12  # as `kCopyTileBits`
_THREAD_BITS = THREADS.bit_length() - 1
_MOST_SUM_COLUMN_BITS = 6
_FEWEST_TERMS_A_THREAD, _MOST_TERMS_A_THREAD = 16, 64


def _bits_for(size: int) -> int:
    return (size - 1).bit_length()


def _blocks_of(size: int, bits: int) -> int:
    return ((size - 1) >> bits) + 1


def map_call(task: tasks.Map) -> Call:
    formula, inputs, out = task
    operands = [
        Struct("Single", (each,)) if isinstance(each, View) and not each.shape else each
        for each in inputs
    ]
    arguments = Function(formula), out.size, out, *operands
    blocks = -(-out.nbytes // _MAP_BYTES_A_BLOCK)
    return Call(_HEADER, "map_elements", (), out.dtype, arguments, blocks)


def draw_call(task: tasks.Draw) -> Call:
    out, time = task.out, task.time or null("float64")
    arguments = Function(task.formula, "double"), out.size, out, task.seed, time, *task.numbers
    return Call(_HEADER, "draw_elements", (), out.dtype, arguments, -(-out.size // (4 * THREADS)))


def copy_call(task: tasks.Copy) -> Call:
    source, out = task
    axes, transposes = copy_axes(source, out)
    if axes[2].size * axes[3].size < THREADS:  # such tiles would be nearly empty
        longest = max((2, 1, 0), key=lambda index: axes[index].size)
        axes[2], axes[longest], transposes = axes[longest], axes[2], transposes and longest == 2
    outer, middle, down, across = (axis.size for axis in axes)
    # A transposition's tile is square, unless that would be mostly empty.
    room = _COPY_TILE_BITS - transposes * min(_bits_for(down), _COPY_TILE_BITS // 2)
    across_bits = min(_bits_for(across), room)
    tiles = outer * middle * _blocks_of(across, across_bits)
    tiles *= _blocks_of(down, _COPY_TILE_BITS - across_bits)
    arguments = source, out, *(Struct("CopyAxis", axis) for axis in axes), across_bits, tiles
    shared_bytes = transposes * (33 << _COPY_TILE_BITS) // 32 * out.dtype.itemsize
    blocks = min(tiles, MOST_BLOCKS)
    return Call(
        _HEADER,
        "copy_tiles",
        (transposes,),
        out.dtype,
        arguments,
        blocks,
        shared_bytes,
        blocks_a_multiprocessor=4,
    )


def _sum_block_bits(shape: Shape) -> tuple[int, int]:
    """`across_bits` and `down_bits`."""
    _, length, inner = shape
    down_bits = _bits_for(-(-length // _FEWEST_TERMS_A_THREAD))
    across_bits = min(_bits_for(inner), max(_MOST_SUM_COLUMN_BITS, _THREAD_BITS - down_bits))
    return across_bits, min(down_bits, _THREAD_BITS - across_bits)


def sum_calls(task: tasks.Sum, scratch: tasks.Scratch) -> list[Call]:
    calls = []
    passes = tasks.sum_in_parts(
        task, scratch, lambda shape: _MOST_TERMS_A_THREAD << _sum_block_bits(shape)[1]
    )
    for (source, out), part_length in passes:
        (outer, parts, inner), bits = out.shape, _sum_block_bits(source.shape)
        blocks = _blocks_of(outer * parts, _THREAD_BITS - sum(bits)) * _blocks_of(inner, bits[0])
        arguments = source, out, outer * parts, parts, source.shape[1], inner, part_length, *bits
        shared_bytes = THREADS * out.dtype.itemsize
        calls.append(Call(_HEADER, "sum_segments", (), out.dtype, arguments, blocks, shared_bytes))
    return calls
