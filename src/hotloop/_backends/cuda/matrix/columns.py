"""The calls of columns.cuh."""

from hotloop._backends import tasks
from hotloop._backends.cuda.limits import THREADS, WARP, Limits
from hotloop._backends.cuda.matrix.call import Call, Struct
from hotloop._backends.view import View
from hotloop._graph.ops import ALIGNMENT
from hotloop._graph.window import Window

ColumnTask = tasks.ImageToColumns | tasks.ColumnsToImage
_MOST_ITEMS = 2**31 - 1
_MOST_THREADS = 1024
_CACHE_LINE_BYTES = 128
_MOST_BURST_BYTES = 6 << 20
_BLOCK_SIZES = [WARP << bits for bits in range(7)]


def column_calls(task: ColumnTask, limits: Limits, setting: tasks.Setting | None) -> list[Call]:
    """One for each run of images whose items can be counted in 32 bits."""
    source, window, channels_last, out = task[0], task.window, task.channels_last, task.out
    cuts = isinstance(task, tasks.ImageToColumns)
    channels, vector = (source if cuts else out).shape[3], ALIGNMENT // out.dtype.itemsize
    is_aligned = channels % vector == 0 and (source.address | out.address) % ALIGNMENT == 0
    count = vector if is_aligned else 1
    slides = [
        Struct(f"Slide<{a.kernel}, {a.stride}, {a.dilation}>", (a.size, a.outputs, a.padding))
        for a in (window.y, window.x)
    ]
    template: tuple[int | str, ...] = (channels_last, count, slides[0].name, slides[1].name)
    if isinstance(task, tasks.ColumnsToImage):
        template += (task.averages,)
    items = channels // count * (window.outputs if cuts else window.y.size * window.x.size)
    calls, images = [], range(out.shape[0])
    for first in images[:: _MOST_ITEMS // items]:
        some = images[first : first + _MOST_ITEMS // items]
        threads, blocks = setting or (THREADS, -(-len(some) * items // THREADS))
        arrays = source.picked(some), out.picked(some)
        arguments = *arrays, len(some) * items, channels // count, *slides
        if cuts:
            arguments += (_bursts(arrays[0], len(some) * items, window, limits),)
        function = "image_to_columns" if cuts else "columns_to_image"
        calls.append(
            Call("columns.cuh", function, template, out.dtype, arguments, blocks, 0, threads)
        )
        calls[-1].most_threads = _MOST_THREADS
    return calls


def _bursts(images: View, items: int, window: Window, limits: Limits) -> Struct:
    """None unless the windows read every cache line, and the cache can hold a burst."""
    reads_all = all(axis.stride <= axis.kernel for axis in (window.y, window.x))
    lines = images.nbytes // _CACHE_LINE_BYTES if reads_all and limits.has_large_cache else 0
    item_bits = min(31, max(1, items * _MOST_BURST_BYTES // images.nbytes).bit_length() - 1)
    return Struct("Bursts", (item_bits, -(-(lines << item_bits) // items), lines))


def column_variants(task: ColumnTask, limits: Limits) -> tasks.Variants:
    usual = column_calls(task, limits, None)[0]
    grids = {usual.blocks, *(limits.multiprocessors << bits for bits in (0, 1, 2, 3, 4, 6, 8))}
    values = _BLOCK_SIZES, sorted(grids)
    return tasks.Variants(("block", "grid"), values, (usual.threads, usual.blocks))
