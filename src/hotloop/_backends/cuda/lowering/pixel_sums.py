"""The jobs of pixel_sums.cuh."""

import math
from collections.abc import Sequence

from hotloop._backends.cuda import emitter
from hotloop._backends.cuda.job import Job, Scratch, job_for
from hotloop._backends.cuda.limits import THREADS, enough_parts
from hotloop._backends.cuda.lowering.context import Context
from hotloop._backends.cuda.lowering.operands import InMemory, row_count
from hotloop._backends.cuda.lowering.pointwise import load_inputs, vec4_statements
from hotloop._backends.cuda.lowering.row_loop import Place
from hotloop._backends.cuda.rows import stride
from hotloop._graph import ops
from hotloop._graph.values import Extent

_HEADER = "pixel_sums.cuh"
_WIDEST, _NARROWEST = 32, 4  # in vec4s; 4 in half precision are one sector of memory
_TERMS_A_THREAD = 32


def sum_pixels(context: Context, op: ops.PixelSum) -> list[Job]:
    """Images that are too few to fill the GPU are cut into parts, which a second job sums."""
    extent, job = op.extent, job_for(op, _HEADER)
    place = _place(context, extent)
    if place.parts == 1:
        outputs = list(map(InMemory(context, job), op.outputs))
        return [_summing(context, job, extent, place, _terms(InMemory(context, job), op), outputs)]
    nbytes = context.matrix_rows(extent.rows, place.parts) * stride(extent.width)
    scratches = [Scratch(nbytes * context.unit.sum_itemsize) for _ in op.outputs]
    first = Job("PixelSumParts", _HEADER, reads=list(op.reads), writes=list(scratches))
    parts = f"Rows<Real, {extent.width}>"
    outputs = [f"{parts}{{{first.argument('Real*', each)}}}" for each in scratches]
    _summing(context, first, extent, place, _terms(InMemory(context, first), op), outputs)
    loads = (f"{parts}{{{job.reading('Real*', each)}}}.load(row, column)" for each in scratches)
    own = f"const Vec4s<{len(scratches)}> own{{{{{', '.join(loads)}}}}};"
    by_row = emitter.braced("return [=](int row)", [own, "return [=] { return own; };"])
    terms = emitter.function("int, int column", [f"{by_row};"])
    outputs, whole = (
        list(map(InMemory(context, job), op.outputs)),
        Place(place.across, place.vec4s, 1),
    )
    return [
        first,
        _summing(context, job, extent._replace(pixels=place.parts), whole, terms, outputs),
    ]


def _place(context: Context, extent: Extent) -> Place:
    """Its `parts` are those of one image."""
    images = math.ceil(context.tiled_matrix_rows(*extent[:2]) / extent.pixels)
    vec4s, wanted = stride(extent.width) // 4, 2 * context.limits.multiprocessors
    across = math.ceil(vec4s / math.ceil(vec4s / _WIDEST))

    def blocks() -> int:
        return images * math.ceil(vec4s / across)

    while blocks() < wanted and across >= 2 * _NARROWEST and extent.pixels > 4 * THREADS // across:
        across = math.ceil(across / 2)
    terms = math.ceil(extent.pixels / (THREADS // across))
    parts = min(math.ceil(terms / _TERMS_A_THREAD), math.ceil(2 * wanted / blocks()))
    return Place(across, vec4s, enough_parts(parts, terms, "float32"))


def _terms(name: InMemory, op: ops.PixelSum) -> str:
    numbered = list(enumerate(op.inputs))
    shared = [each for each in numbered if each[1].extent.pixels == 1]
    results = ", ".join(f"y{index}" for index in range(len(op.outputs)))
    lines = [*vec4_statements(op.formula), f"return Vec4s<{len(op.outputs)}>{{{{{results}}}}};"]
    loads = load_inputs(name, (each for each in numbered if each not in shared), op.extent)
    finish = emitter.braced("return [=]", lines)
    by_row = emitter.braced("return [=](int row)", [*loads, f"{finish};"])
    loads = load_inputs(name, shared, op.extent._replace(pixels=1))
    return emitter.function("int row, int column", [*loads, f"{by_row};"])


def _summing(
    context: Context, job: Job, extent: Extent, place: Place, terms: str, outputs: Sequence[str]
) -> Job:
    job.blocks = context.matrix_rows(extent.rows) * place.blocks
    stores = [f"{each}.store(row, column, sums.values[{n}]);" for n, each in enumerate(outputs)]
    store = emitter.function("int row, int column, const auto& sums", stores)
    template = [extent.pixels, place.parts, len(outputs), place.type]
    return job.calling("sum_pixels", template, "block", row_count(extent.rows), terms, store)
