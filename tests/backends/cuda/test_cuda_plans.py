"""Planning and compiling for GPUs, which needs none."""

import dataclasses
import itertools
import time

import cases
import image_cases
import pytest
from conftest import GPUS

from hotloop import nn, optim
from hotloop._backends.cuda import cost, tiling
from hotloop._backends.cuda.choice import choose_plan, planned
from hotloop._backends.cuda.fused.search import find_region
from hotloop._backends.cuda.limits import MOST_TERMS, resolve_precision
from hotloop._backends.cuda.lowering.context import Context, arrange
from hotloop._backends.cuda.resident.plan import ResidentPlan
from hotloop._backends.layout import Layout
from hotloop._model.network import Network, Variant

PRECISIONS = ["float64", "float32", "tf32", "bfloat16"]
EVERY_KERNEL = [
    nn.Normalize(0, 2),
    nn.Dense(40),
    nn.GELU(),
    nn.Dropout(),
    nn.QuatNorm(),
    nn.Softmax(),
    nn.Tanh(),
]
EVERY_IMAGE_KERNEL = [
    nn.BatchNorm(),
    nn.Conv2d(64, 3, stride=2),
    nn.MaxPool2d(2),
    nn.Conv2d(64, 3, padding=1),
    nn.AvgPool2d(3, stride=2),
    nn.Flatten(),
    nn.Residual([nn.Dense(576)]),
]
DISTINCT = [(gpu, p) for gpu in GPUS for p in PRECISIONS if resolve_precision(p, GPUS[gpu]) == p]


def plan(network, batch_size, precision, limits, wanted="layered", graph=None, members=1):
    graph = graph or network.training(Variant("uint8", True), optim.Adam()._emit(), False).graph
    context = Context(graph, batch_size, Layout(network.parameters, arrange), precision, limits)
    return planned(wanted, context, members)[1]


@pytest.mark.parametrize(("gpu", "precision"), DISTINCT)
def test_every_kernel_family_compiles(gpu, precision):
    compiler = pytest.importorskip("hotloop._backends.cuda.compiler", reason="needs the GPU extra")
    limits = GPUS[gpu]
    classifier, regressor = (
        Network([*EVERY_KERNEL, nn.Dense(3)], 30, loss) for loss in ("cross_entropy", "huber")
    )
    plans = [
        plan(classifier, 20_000, precision, limits),
        plan(regressor, 20_000, precision, limits),
        plan(classifier, 64, precision, limits, graph=classifier.prediction(Variant()).graph),
        plan(regressor, 64, precision, limits, graph=regressor.update(optim.Adam()._emit()).graph),
    ]
    sources = {launch.source for each in plans for launch in each.launches}
    for cubin in [compiler.compile_soon(source, limits.capability) for source in sources]:
        assert cubin.result().startswith(b"\x7fELF")


@pytest.mark.parametrize(
    ("gpu", "precision"),
    [
        ("sm75", "float32"),
        ("sm89", "tf32"),
        ("sm90", "bfloat16"),
        ("sm90", "tf32"),
        ("sm120", "float64"),
    ],
)
def test_every_kernel_family_for_images_compiles(gpu, precision):
    compiler = pytest.importorskip("hotloop._backends.cuda.compiler", reason="needs the GPU extra")
    network, limits = Network(EVERY_IMAGE_KERNEL, (1, 33, 33), "mse"), GPUS[gpu]
    graph = network.training(Variant(augment=("crop", "flip")), optim.Adam()._emit(), False).graph
    sources = {
        launch.source for launch in plan(network, 512, precision, limits, graph=graph).launches
    }
    has_halos = any("halo_weight_gradient" in source for source in sources)
    assert has_halos == (gpu == "sm90")
    for cubin in [compiler.compile_soon(source, limits.capability) for source in sources]:
        assert cubin.result().startswith(b"\x7fELF")


@pytest.mark.parametrize(("gpu", "precision"), DISTINCT)
def test_convolutions_keep_within_the_devices_limits(gpu, precision):
    limits = GPUS[gpu]
    for channels, kernel, batch_size in itertools.product([1, 5, 64, 2048], [1, 3, 11], [1, 4096]):
        block = [nn.Conv2d(channels, kernel, padding="same"), nn.BatchNorm(), nn.ReLU()]
        layers = [*block, *block, nn.MaxPool2d(2), nn.Flatten(), nn.Dense(3)]
        for launch in plan(
            Network(layers, (3, 20, 20), "mse"), batch_size, precision, limits, "auto"
        ).launches:
            assert launch.shared_bytes <= limits.shared_bytes
            assert 0 < launch.blocks < 2**31 and 8 * len(launch.arguments) <= 4096


@pytest.mark.parametrize(
    ("gpu", "precision"), [("sm75", "float32"), ("sm89", "tf32"), ("sm90", "bfloat16")]
)
def test_a_lone_pass_is_one_region(gpu, precision):
    program = pytest.importorskip("hotloop._backends.cuda.program", reason="needs the GPU extra")
    network, limits = Network([*[nn.Dense(32), nn.ReLU()] * 2, nn.Dense(3)], 32, "mse"), GPUS[gpu]
    sources = [program.BEGIN_BATCH.source(limits)]
    for graph, launches in (
        (network.lone_forward(True), 1),
        (network.lone_backward(True, True), 2),
    ):
        made = plan(network, 1 << 18, precision, limits, "fused", graph)
        assert len(made.launches) == launches
        sources += [launch.source for launch in made.launches]
    for cubin in [program.compiler.compile_soon(source, limits.capability) for source in sources]:
        assert cubin.result().startswith(b"\x7fELF")


def test_normalising_activating_and_pooling_take_one_pass_each_way():
    block = [nn.Conv2d(16, 3, bias=False), nn.BatchNorm(), nn.ReLU(), nn.MaxPool2d(2)]
    network = Network([*block, *block, nn.Flatten(), nn.Dense(3)], (3, 30, 30), "mse")
    made = plan(network, 64, "tf32", GPUS["sm90"])
    titles = [job.title.partition(" in ")[0] for each in made.stages["step"] for job in each.jobs]
    on_images = [title for title in titles if title.startswith(("Conv", "Max", "Map"))]
    assert sorted(on_images) == [
        "Convolve(0.weight)+PartialSums",
        "Convolve(4.weight)+PartialSums",
        "ConvolveInputGradient(4.weight)+Map+PartialSums",
        "ConvolveWeightGradient(0.weight)",
        "ConvolveWeightGradient(4.weight)",
        *["MaxPool+Map"] * 2,
        *["MaxPoolGradient+Map"] * 2,
    ]


@pytest.mark.parametrize(("gpu", "precision"), DISTINCT)
def test_launches_keep_within_the_devices_limits(gpu, precision):
    limits = GPUS[gpu]
    for width, batch_size in itertools.product([1, 8, 100, 4096, 100_000], [1, 50, 4096, 2**20]):
        network = Network([nn.Dense(width), nn.ReLU(), nn.Dense(width), nn.Dense(3)], 17, "mse")
        made = plan(network, batch_size, precision, limits, "auto")
        if isinstance(made, ResidentPlan):
            assert made.shared_bytes <= limits.shared_bytes
            made = plan(network, batch_size, precision, limits, "fused")
        for launch in made.launches:
            assert launch.shared_bytes <= limits.shared_bytes
            assert 0 < launch.blocks < 2**31 and 8 * len(launch.arguments) <= 4096


@pytest.mark.parametrize("seed", cases.SEEDS)
@pytest.mark.parametrize("batch_size", [100, 5000])
@pytest.mark.parametrize("wanted", ["layered", "fused"])
def test_no_job_shares_a_launch_or_a_buffer_with_one_it_depends_on(seed, batch_size, wanted):
    case = cases.draw(seed, widest=260 if wanted == "layered" else 100)
    check_order(Network(case.layers, case.input_shape, case.loss), batch_size, wanted)


@pytest.mark.parametrize("seed", image_cases.SEEDS)
@pytest.mark.parametrize("batch_size", [10, 5000])
def test_nor_does_one_that_works_on_images(seed, batch_size):
    case = image_cases.draw(seed)
    check_order(Network(case.layers, case.input_shape, case.loss), batch_size, "auto")


def test_nor_does_an_opening_residual_layer():
    check_order(Network([nn.Residual([nn.Dense(8)]), nn.Dense(3)], 8, "mse"), 100, "layered")


def check_order(network, batch_size, wanted):
    made, written = plan(network, batch_size, "tf32", GPUS["sm90"], wanted), set()
    for launch in made.launches:
        buffers = {a.value for a in launch.arguments if a.value in made.buffers.slots}
        assert len({made.buffers.slots[value] for value in buffers}) == len(buffers)
        assert {value for job in launch.jobs for value in job.reads} & buffers <= written
        written |= {value for job in launch.jobs for value in job.writes}

    # An update overwrites weights, and the last launch the records, so no other job may read them.
    *others, last = made.stages["step"]
    assert all(job.title == "Advance" or job.title.endswith("+Update") for job in last.jobs)
    updated = set()
    for launch in (*others, last):
        updated |= {
            value for job in launch.jobs for value in job.writes if value in network.trained
        }
        assert updated.isdisjoint(value for job in launch.jobs for value in job.reads)
    assert updated == set(network.trained)


@pytest.mark.parametrize(("gpu", "precision"), DISTINCT)
def test_the_regions_compile(gpu, precision):
    compiler = pytest.importorskip("hotloop._backends.cuda.compiler", reason="needs the GPU extra")
    layers = [nn.Dense(12) if isinstance(layer, nn.Dense) else layer for layer in EVERY_KERNEL]
    network, limits = Network([*layers, nn.Dense(3)], 6, "cross_entropy"), GPUS[gpu]
    wide = Network(
        [nn.Dense(64 if precision == "bfloat16" else 9), nn.ReLU(), nn.Dense(3)], 20, "mse"
    )
    plans = [
        plan(wide, 100_000, precision, limits, "fused"),
        plan(wide, 100_000, precision, limits, "fused", wide.prediction(Variant()).graph),
    ]
    sources = [launch.source for each in plans for launch in each.launches]
    sources.append(plan(network, 13, precision, limits, "resident").source)
    for cubin in [compiler.compile_soon(source, limits.capability) for source in sources]:
        assert cubin.result().startswith(b"\x7fELF")


@pytest.mark.parametrize(
    ("widths", "batch_size", "precision", "expected"),
    [
        ((16, 64, 64, 1), 64, "tf32", "resident"),
        ((784, 256, 128, 10), 128, "tf32", "fused"),
        ((32, 128, 128, 128, 128, 3), 262_144, "bfloat16", "fused"),
        ((192, 1000, 256), 64, "tf32", "layered"),
    ],
)
def test_the_planner_chooses(widths, batch_size, precision, expected):
    layers = [layer for width in widths[1:] for layer in (nn.Dense(width), nn.ReLU())][:-1]
    network = Network(layers, widths[0], "mse")
    graph = network.training(Variant(), optim.Adam()._emit(), False).graph
    layout = Layout(network.parameters, arrange)
    context = Context(graph, batch_size, layout, precision, GPUS["sm90"])
    assert choose_plan("auto", context).plan == expected


@pytest.mark.parametrize(
    ("widths", "batch_size", "title", "together"),
    [
        ((512, 1024, 1024, 100), 512, "Dense(2.weight)", 1),  # 128 long blocks, and short ones
        ((784, 128, 128, 1), 2048, "DenseWeightGradient(2.weight)", 2),  # deep, but in short parts
    ],
)
def test_only_long_blocks_are_kept_apart(widths, batch_size, title, together):
    layers = [layer for width in widths[1:] for layer in (nn.Dense(width), nn.ReLU())][:-1]
    launches = plan(Network(layers, widths[0], "mse"), batch_size, "tf32", GPUS["sm90"]).launches
    (launch,) = (each for each in launches if any(title in job.title for job in each.jobs))
    assert GPUS["sm90"].blocks_that_fit(launch.shared_bytes) == together


@pytest.mark.parametrize(
    ("gpu", "batch_size", "members", "threads"),
    [
        ("sm90", 64, 132, 256),
        ("sm90", 64, 133, 128),
        ("sm90", 128, 133, 256),
        ("sm89", 64, 99, 256),
    ],
)
def test_a_crowded_sweep_has_half_blocks_if_two_then_fit(gpu, batch_size, members, threads):
    network = Network([nn.Dense(64), nn.ReLU(), nn.Dense(64), nn.ReLU(), nn.Dense(1)], 16, "mse")
    graph = network.training(Variant(), optim.Adam()._emit(), False).graph
    made = plan(network, batch_size, "tf32", GPUS[gpu], "resident", graph, members)
    assert made.threads == threads


@pytest.mark.parametrize(
    "layers", [[nn.Dense(8)] * 1000, [nn.Dense(8), *[nn.Normalize(0, 1)] * 180]]
)
def test_a_very_deep_network_is_planned_quickly_and_within_the_limits(layers):
    network, began = Network(layers, 8, "mse"), time.process_time()
    launches = plan(network, 5000, "tf32", GPUS["sm90"], "auto").launches
    assert time.process_time() - began < 8
    assert all(8 * len(launch.arguments) <= 4096 for launch in launches)


@pytest.mark.parametrize(
    ("layers", "shape", "rows", "wanted", "title"),
    [
        ([nn.Dense(8)], 8, 1 << 23, "layered", "DenseWeightGradient"),
        ([nn.Dense(8)], 8, 1 << 23, "fused", "fused region"),
        ([nn.Conv2d(64, 3, padding=1)], (64, 32, 32), 1 << 13, "layered", "WeightGradient"),
    ],
)
def test_a_small_gpu_sums_no_more_terms_in_a_row(layers, shape, rows, wanted, title):
    small = dataclasses.replace(GPUS["sm90"], multiprocessors=2)
    launches = plan(Network(layers, shape, "mse"), rows, "bfloat16", small, wanted).launches
    (job,) = (job for launch in launches for job in launch.jobs if title in job.title)
    assert job.blocks >= 64


@pytest.mark.parametrize(
    ("gpu", "precision"), [("sm75", "float32"), ("sm90", "tf32"), ("sm90", "bfloat16")]
)
def test_long_sums_compile(gpu, precision):
    compiler = pytest.importorskip("hotloop._backends.cuda.compiler", reason="needs the GPU extra")
    layers = [nn.GlobalAvgPool2d(), nn.Dense(1 << 21), nn.Softmax(), nn.Dense(256)]
    network, limits = Network(layers, (8, 1, 5000), "mse"), GPUS[gpu]
    made = plan(network, 64, precision, limits, graph=network.prediction(Variant()).graph)
    assert [bool(tile.run_slices) for tile in made.tilings] == [False, True]
    for cubin in [compiler.compile_soon(source, limits.capability) for source in made.sources]:
        assert cubin.result().startswith(b"\x7fELF")


@pytest.mark.parametrize(("gpu", "precision"), [("sm75", "float32"), ("sm89", "bfloat16")])
def test_a_row_that_needs_another_wave_of_blocks_hardly_changes_a_regions_cost(gpu, precision):
    network = Network([nn.Dense(64), nn.ReLU(), nn.Dense(64), nn.ReLU(), nn.Dense(3)], 32, "mse")
    graph = network.training(Variant(), optim.Adam()._emit(), False).graph
    layout, limits = Layout(network.parameters, arrange), GPUS[gpu]

    def best(rows):
        context = Context(graph, rows, layout, precision, limits)
        region = find_region(context, most_instructions=4000)
        # In float32 a block has only some tens of iterations, which are whole.
        tolerance = 0.05 if precision == "float32" else 0.01
        return region.block_shape, pytest.approx(cost.fused(context, region), rel=tolerance)

    for waves in (1, 2, 4):
        rows = waves * limits.multiprocessors * MOST_TERMS
        assert best(rows + 1) == best(rows)


def test_a_gpu_without_tensor_cores_steps_down():
    resolved = [resolve_precision(wanted, GPUS["sm75"]) for wanted in ("auto", *PRECISIONS)]
    assert resolved == ["float32", "float64", "float32", "float32", "float32"]
    assert resolve_precision("auto", GPUS["sm89"]) == "tf32"
    assert tiling.unit_for("float64", GPUS["sm75"]).name == "PlainUnit"
