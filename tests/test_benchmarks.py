"""The benchmark command, without its slow peers."""

import dataclasses
import itertools
import os
import signal
import threading
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from support import ROOT, assert_close, run_python
from torch.utils.flop_counter import FlopCounterMode

from benchmarks import (
    autotuning,
    calls,
    contender,
    drawn,
    launches,
    layers,
    pictures,
    processes,
    report,
    speed_map,
    torch_module,
    with_hotloop,
    with_torch,
)
from benchmarks.ceilings import Ceilings
from benchmarks.forms import AUTO, FIRST_USE, Form, hotloop_forms, peer_forms
from benchmarks.networks import Network, mlp
from benchmarks.races import Race, run_races, split_into_heats
from benchmarks.stacked_torch import FusedStackedAdam, StackedNetwork, TraceableStackedAdam
from benchmarks.timing import calibrate
from benchmarks.workloads import LOSSES, OPTIMIZERS, Workload, member_rates, workloads

TINY, SWEEP = workloads("cpu")["tiny"], workloads("cpu")["sweep"]
EVERY_KIND = Workload(
    "every kind",
    Network(
        (2, 20, 28),
        (
            # With fewer channels, the shortcut's gradient corrupts PyTorch 2.13's heap in oneDNN.
            *(layers.Conv(16, 3, padding=1), layers.ReLU(), layers.MaxPool(2, 2)),
            layers.Residual(
                (layers.Conv(16, 3, 2, 1, bias=False), layers.BatchNorm()), (layers.Conv(16, 1, 2),)
            ),
            layers.Residual((layers.ReLU(), layers.Conv(16, 1))),
            *(layers.MaxPool(3, 1, 1), layers.AvgPool(2, 1), layers.Flatten(), layers.Dropout(0.0)),
            *(layers.Dense(7), layers.ReLU(), layers.Dense(3)),
        ),
    ),
    "cross_entropy",
    batch_size=5,
    precision="float32",
)
# No network has a use for both this and Flatten.
GLOBALLY_POOLED = dataclasses.replace(
    EVERY_KIND,
    network=Network((1, 6, 5), (layers.Conv(4, 3), layers.GlobalAvgPool(), layers.Dense(3))),
)
SEGMENTING = dataclasses.replace(
    EVERY_KIND,
    network=Network(
        (2, 6, 8),
        (
            *(layers.Conv(8, 3, padding=1), layers.GroupNorm(2)),
            layers.Skip((layers.MaxPool(2, 2), layers.Conv(8, 1, groups=4), layers.UpConv(3))),
            layers.Conv(4, 1),
        ),
    ),
)
FORMULAS = [
    Workload(
        name,
        Network(
            (5,),
            (
                layers.Dense(
                    6,
                ),
                *norm,
                layers.Activation(name),
                layers.Dense(3),
            ),
        ),
        loss,
        7,
        "float32",
    )
    for name, loss, norm in zip(
        layers.ACTIVATIONS, itertools.cycle(LOSSES), itertools.cycle([(), (layers.LayerNorm(),)])
    )
]
same_networks = pytest.mark.parametrize(
    "workload", [EVERY_KIND, GLOBALLY_POOLED, SEGMENTING, TINY, *FORMULAS]
)


def rows_of(table):
    rows = [line.strip("| ").split(" | ") for line in table.splitlines() if line.startswith("|")]
    return {name: cells for name, *cells in rows}


def test_the_command_prints_its_table():
    arguments = "--workloads", "table", "--plans", "auto", "resident", "--no-peers", "--turns=3"
    rows = rows_of(run_python("-m", "benchmarks", *arguments, cwd=ROOT))
    assert rows["held-out shapes, microseconds a step"] == ["`table`"]
    assert rows["hotloop resident"] == ["-"] and rows["plan, hotloop"] == ["layered"]
    for name in ("hotloop", "seconds to compile, hotloop", "peak MB, hotloop"):
        assert float(rows[name][0].replace(",", "")) > 0


def test_the_module_is_timed_on_the_workloads_that_the_device_has(monkeypatch):
    monkeypatch.setattr(torch_module, "_WORKLOADS", ("field128", "tiny"))
    rows = rows_of(torch_module.table("cpu", rounds=1))
    assert "`field128`" not in rows and float(rows["`tiny`"][-2]) < 1e-5


def test_inference_is_timed_and_a_failure_costs_only_its_own_result(capsys):
    inference = workloads("cuda")["inference"]
    small, missing = dataclasses.replace(inference, batch_size=2048), Form("missing", "eager")
    (race,) = run_races({small: [missing, AUTO]}, "cpu", rounds=1, most_processes=2)
    assert race.failed == {missing} and race.step_seconds[AUTO] > 0 and race.call_seconds[AUTO] > 0
    log = capsys.readouterr().err
    assert "FAILED: missing eager on inference" in log and "ModuleNotFoundError" in log
    assert str(race) in log


@pytest.mark.parametrize(
    ("fate", "message"), [(signal.SIGKILL, "died with exit code -9"), (signal.SIGSTOP, "no answer")]
)
def test_a_contender_that_dies_or_hangs_is_an_error(fate, message, monkeypatch):
    monkeypatch.setattr(contender, "_RUN_TIMEOUT_SECONDS", 1)
    with contender.started([(FIRST_USE, TINY)], "cpu") as (victim,):
        os.kill(victim._process.pid, fate)
        with pytest.raises(contender.ContenderError, match=f"on tiny .*{message}"):
            victim.seconds(1)
        assert not victim._process.is_alive()


def test_two_trainings_at_once(monkeypatch):
    monkeypatch.setattr(processes, "_SHARED_RUN_SECONDS", 0.05)
    assert processes.sharing_slowdown(TINY) > 0


@pytest.mark.parametrize(
    ("fixed", "repeat", "wanted"),
    [(1e-4, 2e-5, 0.1), (0.06, 4e-4, 0.6), (0.6, 1.5e-4, 2), (0, 0.5, 0.5)],
)
def test_calibration_drowns_the_fixed_cost_despite_noise(fixed, repeat, wanted):
    noise = itertools.cycle([1.1, 1.0, 0.9, 1.15, 0.95])
    hiccups = itertools.chain([0, 0, 1], itertools.repeat(0))
    lengths = calibrate(lambda repeats: fixed * next(noise) + repeats * repeat + next(hiccups), 0.1)
    assert lengths.short >= 1
    assert (lengths.long - lengths.short) * repeat == pytest.approx(wanted, rel=0.2)


def test_heats_keep_to_the_number_of_processes():
    races = [Race(TINY, [AUTO] * count) for count in (3, 2, 9, 1, 4, 1)]
    sizes = [[len(race.forms) for race in heat] for heat in split_into_heats(races, 5)]
    assert sizes == [[3, 2], [9], [1, 4], [1]]
    large = [Race(workloads("cuda")["vgg16"], [AUTO]), Race(TINY, [AUTO])]
    assert len(split_into_heats(large, 5)) == 2


def test_inference_has_a_heat_of_its_own():
    names = "tiny", "mlp", "inference", "odd", "wide"
    heats = split_into_heats([Race(workloads("cuda")[name], [AUTO]) for name in names], 60)
    assert list(map(len, heats)) == [2, 1, 2]


def test_the_tables_of_a_whole_run_on_a_gpu():
    races = []
    for workload in workloads("cuda").values():
        forms = hotloop_forms(workload, ["auto", "layered"]) + peer_forms(workload, "cuda")
        seconds = {form: 1e-5 * (1 + index) for index, form in enumerate(forms)}
        races.append(Race(workload, forms, seconds, {form: 1e-4 + seconds[form] for form in forms}))
    races[0].failed.add(Form("jax", "scan"))
    del races[0].step_seconds[Form("jax", "scan")]
    limits = Ceilings({"tf32": SWEEP.flops / 1e-5, "bfloat16": 1e15, "float16": 1e15}, 1e12)
    tables = report.tables(races, AUTO, limits).split("\n\n")
    main, held_out, convolutional, held_out_convolutional, inference, formulas = map(
        rows_of, tables
    )
    assert len(formulas["hotloop"]) == 7
    assert convolutional["jax unrolled"] == ["80.0", *["-"] * 10]
    assert len(held_out_convolutional["hotloop"]) == 2
    assert main["microseconds a step"][:3] == ["`tiny`", "`sweep`", "`mlp`"]
    assert main["hotloop layered"][:3] == ["20.0", "-", "20.0"] and main["jax scan"][0] == "failed"
    assert main["**fastest peer / hotloop**"][:3] == ["-", "**3.00x**", "**4.00x**"]
    assert main["hotloop's fraction of the hardware's limit"][:2] == ["0.39%", "100%"]
    assert len(held_out["hotloop"]) == 6 and inference["hotloop"] == ["10.0", "110.0"]


def test_an_older_gpu_has_its_own_rows_and_stays_out_of_the_chart():
    ours, held, _ = forms = hotloop_forms(TINY, ["auto"], ["sm_89"])
    peer = Form("jax", "scan")
    seconds, plans = {ours: 2e-6, held: 4e-6, peer: 6e-6}, {ours: "resident", held: "fused"}
    race = Race(
        TINY, [*forms, peer], seconds, peak_bytes={ours: 2e6, held: 1e6}, chosen_plans=plans
    )
    rows = rows_of(report.tables([race], AUTO, None))
    assert rows["hotloop as sm_89"] == ["4.0"] and rows["plan, hotloop as sm_89"] == ["fused"]
    assert rows["**fastest peer / hotloop as sm_89**"] == ["**1.50x**"]
    assert rows["peak MB, hotloop"] == ["2.0"]
    title, *bar, _ = texts_of(report.chart([race], "<a> & b"))
    assert title.endswith("<a> & b") and bar == ["16-64-64-1, batch 64", "3.0x, 2.0 µs"]


def test_only_a_peer_gets_the_peak_of_its_most_frugal_form():
    ours, layered, _ = forms = hotloop_forms(TINY, ["auto", "layered"])
    scan, unrolled = peers = [Form("jax", "scan"), Form("jax", "unrolled")]
    peaks = {ours: 4e6, layered: 3e6, scan: 6e6, unrolled: 5e6}
    race = Race(TINY, forms + peers, dict.fromkeys(peaks, 1e-6), peak_bytes=peaks)
    rows = rows_of(report.tables([race], ours, None))
    assert rows["peak MB, hotloop"] == ["4.0"] and rows["peak MB, jax"] == ["5.0"]


def texts_of(picture):
    return [element.text for element in ElementTree.fromstring(picture) if element.text]


def test_the_map_shows_every_point_and_its_losses():
    points = speed_map.points()
    ratios = dict.fromkeys(points, 12.34) | {points[-1]: 0.789}
    texts = texts_of(pictures.speed_map(ratios))
    assert texts.count("12.3") == len(points) - 1 and texts[-1] == "0.79"
    rows = rows_of(speed_map.summary(ratios))
    assert rows[points[-1].panel] == ["0.79x", "12.34x", "12.34x", "1 of 56"]


def test_the_draws_cover_every_choice_and_the_worst_comes_first():
    some = [drawn.draw(seed, "cuda") for seed in range(48)]
    words = {word for each in some for word in drawn.description(each).split(", ")}
    kinds = {"ReLU", "LayerNorm", "BatchNorm", "Dropout"}
    assert words >= {*layers.ACTIVATIONS, *LOSSES, *OPTIMIZERS, *kinds}
    peer = Form("jax", "scan")
    races = [
        Race(w, [AUTO, peer], {AUTO: t, peer: 2e-6})
        for w, t in zip(some, (1e-6, 4e-6), strict=False)
    ]
    *_, worst, best = rows_of(drawn.table(races)).values()
    assert (worst[-1], best[-1]) == ("0.50x", "2.00x")


def test_single_calls_are_timed_beside_their_peers(monkeypatch):
    monkeypatch.delitem(calls.LIBRARIES, "JAX")
    monkeypatch.setattr(os, "sched_setaffinity", lambda *_: None)
    monkeypatch.setattr(torch, "set_num_threads", lambda *_: None)
    *_, predict, step, blend = rows_of(calls.table("cpu", rounds=1)).values()
    assert [row.count("-") for row in (predict, step, blend)] == [0, 2, 2]


@pytest.mark.gpu
@pytest.mark.unguarded
def test_the_profile_has_a_row_for_each_launch():
    tiny, odd = (workloads("cuda")[name] for name in ("tiny", "odd"))
    resident_anywhere = dataclasses.replace(tiny, network=mlp(4, 8, 1), batch_size=16)
    rows = rows_of(launches.table(resident_anywhere) + launches.table(odd))
    assert float(rows["The resident kernel"][0]) > 0
    assert any("Advance" in title for title in rows)


def test_percentages_have_no_exponent():
    actual = map(report.percentage, [3e-7, 0.0003, 0.0513, 0.0999, 0.34, 0.996, 1.23])
    assert list(actual) == ["0.00003%", "0.03%", "5.1%", "10%", "34%", "100%", "123%"]


@pytest.mark.parametrize("is_fused", [True, False])
def test_a_stacked_member_trains_as_it_would_alone(is_fused):
    stack, rates = StackedNetwork(SWEEP, "cpu"), torch.from_numpy(member_rates())
    parameters, member = stack.parameters, 200
    stacked_adam = (
        FusedStackedAdam(parameters, rates, capturable=False)
        if is_fused
        else TraceableStackedAdam(parameters, rates)
    )
    alone = [parameter[member].detach().clone().requires_grad_() for parameter in parameters]
    adam = torch.optim.Adam(alone, lr=float(rates[member]))
    for rows in (slice(0, 8), slice(8, 16), slice(16, 24)):
        x, y = (torch.from_numpy(array[rows]) for array in SWEEP.data())
        for parameter in parameters + alone:
            parameter.grad = None
        stack.loss(x, y).backward()
        stacked_adam.step()
        hidden = ((x @ alone[0] + alone[1]).relu() @ alone[2] + alone[3]).relu()
        (hidden @ alone[4] + alone[5] - y).square().mean().backward()
        adam.step()
    for actual, expected in zip(parameters, alone, strict=True):
        assert_close(actual[member].detach(), expected.detach(), "float32")


def test_the_count_of_operations():
    assert TINY.flops == 2 * 64 * (2 * 16 * 64 + 3 * 64 * 64 + 3 * 64)
    assert SWEEP.flops == 256 * TINY.flops
    assert workloads("cuda")["inference"].flops == 2 * 262_144 * (32 * 64 + 3 * 64 * 64 + 64 * 3)


def test_the_counts_of_convolutional_networks():
    lenet, vgg16 = workloads("cuda")["lenet"], workloads("cuda")["vgg16"]
    first, rest = 28 * 28 * 6 * 25, 10 * 10 * 16 * 150 + 400 * 120 + 120 * 84 + 84 * 10
    assert lenet.flops == 2 * 128 * (2 * first + 3 * rest)
    assert lenet.least_bytes == 4 * 128 * (28 * 28 + 1)
    # The published count is for 224x224, where the last pool leaves 7x7 and not 8x8.
    assert vgg16.parameter_count == 138_357_544 + 512 * (64 - 49) * 4096
    assert workloads("cuda")["resnet18"].parameter_count == 11_689_512


@pytest.mark.parametrize(
    "name",
    ["cifar", "vgg", "resnet9", "vgg16", "resnet18", "unet", "groupnorm", "speech", "strided"],
)
def test_pytorch_counts_the_same_operations_and_parameters(name):
    workload = workloads("cuda")[name]
    with torch.device("meta"), FlopCounterMode(display=False) as counter:
        network = with_torch.build_network(workload, "meta")
        network(torch.empty(workload.batch_size, *workload.network.input_shape)).sum().backward()
    assert counter.get_total_flops() == workload.flops
    assert sum(each.numel() for each in network.parameters()) == workload.parameter_count


def test_peers_can_be_picked_and_unsuitable_forms_are_left_out():
    def names(workload, device, *wanted):
        return list(map(str, peer_forms(workloads(device)[workload], device, wanted)))

    assert names("vgg", "cuda", "torch:compiled", "jax") == ["torch compiled", "jax scan"]
    assert names("vgg", "cpu", "torch", "jax") == ["torch eager", "torch compiled", "jax jit"]
    assert names("tiny", "cpu", "jax:scan") == ["jax scan", "jax scan, one core"]
    assert hotloop_forms(EVERY_KIND, ["auto", "resident"]) == [AUTO, FIRST_USE]


def test_autotuning_waits_its_turn(monkeypatch, tmp_path):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    has_tuned = threading.Event()

    def tune():
        with autotuning.one_at_a_time():
            has_tuned.set()

    with autotuning.one_at_a_time():
        threading.Thread(target=tune).start()
        assert not has_tuned.wait(0.1)
    assert has_tuned.wait(10)


def pytorch_step(workload):
    """Random weights and a batch, and from them the loss, the gradients and the statistics."""
    generator = np.random.default_rng(0)
    weights = {  # BatchNorm's ones and zeros would hide a mix-up
        name: array + generator.uniform(-0.2, 0.2, array.shape).astype(np.float32)
        for name, array in workload.initial_weights().items()
    }
    batch = [array[: workload.batch_size] for array in workload.data()]
    network = with_torch.build_network(workload, "cpu")
    parameters = dict(network.named_parameters())
    assert parameters.keys() == weights.keys()
    network.load_state_dict({n: torch.from_numpy(w) for n, w in weights.items()}, strict=False)
    loss = with_torch.loss_of(network, workload, "cpu")(*map(torch.from_numpy, batch))
    loss.backward()
    gradients = {name: each.grad.numpy() for name, each in parameters.items() if each.requires_grad}
    return weights, batch, (loss.item(), gradients, dict(network.named_buffers()))


def assert_same_step(actual, expected):
    assert actual[0] == pytest.approx(expected[0], rel=1e-5)
    for actual_arrays, expected_arrays in zip(actual[1:], expected[1:], strict=True):
        assert actual_arrays.keys() == expected_arrays.keys()
        for name, array in expected_arrays.items():
            assert_close(actual_arrays[name], array, "float32", name)


@same_networks
def test_hotloop_trains_the_same_network_as_pytorch(workload):
    weights, (x, y), expected = pytorch_step(workload)
    model = with_hotloop.build_model(workload, "reference", "auto")
    model.set_weights(weights)
    loss = model.train_step(x, y)
    statistics = {name: array for name, array in model.weights().items() if name not in weights}
    assert_same_step((loss, model.gradients(), statistics), expected)


@pytest.fixture
def jax(monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    pytest.importorskip("optax", reason="needs the benchmark's dependency group")
    return pytest.importorskip("jax")


def test_the_speedrun_has_the_same_frozen_layer_for_all(jax):
    from benchmarks.jax_network import channels_last, initial_state, parameters_from
    from benchmarks.with_jax import loss_and_state

    workload = dataclasses.replace(workloads("cuda")["speedrun"], batch_size=3, precision="float32")
    weights, (x, y), (loss, gradients, _) = pytorch_step(workload)
    model, network = with_hotloop.build_model(workload, "reference", "auto"), workload.network
    model.set_weights(weights)
    assert model.train_step(x, y) == pytest.approx(loss, rel=1e-5)
    assert model.gradients().keys() == gradients.keys() == weights.keys() - {"0.weight", "0.bias"}
    step = jax.value_and_grad(lambda *given: loss_and_state(workload, *given)[0])
    given = parameters_from(network, weights), initial_state(network), channels_last(x), y
    actual_loss, actual = jax.jit(step)(*given)
    assert float(actual_loss) == pytest.approx(loss, rel=1e-5) and not actual["0.weight"].any()


@same_networks
def test_jax_trains_the_same_network_as_pytorch(workload, jax):
    from benchmarks.jax_network import channels_last, initial_state, parameters_from
    from benchmarks.with_jax import loss_and_state

    weights, (x, y), (loss, gradients, statistics) = pytorch_step(workload)
    network = workload.network
    step = jax.value_and_grad(lambda *given: loss_and_state(workload, *given), has_aux=True)
    (actual_loss, state), actual_gradients = jax.jit(step)(
        parameters_from(network, weights), initial_state(network), channels_last(x), y
    )
    actual_statistics = {name: array for name, array in state.items() if "running" in name}
    assert_same_step(
        (float(actual_loss), actual_gradients, actual_statistics),
        (loss, parameters_from(network, gradients), statistics),
    )
