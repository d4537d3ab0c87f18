"""The benchmark command, without its slow peers."""

import dataclasses
import itertools
import os
import signal

import pytest
import torch
from support import ROOT, assert_close, run_python

from benchmarks import contender, processes, report
from benchmarks.ceilings import Ceilings
from benchmarks.forms import AUTO, FIRST_USE, Form, hotloop_forms, peer_forms
from benchmarks.races import Race, run_races, split_into_heats
from benchmarks.stacked_torch import FusedStackedAdam, StackedNetwork, TraceableStackedAdam
from benchmarks.timing import calibrate
from benchmarks.workloads import member_rates, workloads

TINY, SWEEP = workloads("cpu")["tiny"], workloads("cpu")["sweep"]


def rows_of(table):
    rows = [line.strip("| ").split(" | ") for line in table.splitlines() if line.startswith("|")]
    return {name: cells for name, *cells in rows}


def test_the_command_prints_its_table():
    arguments = "--workloads", "table", "--plans", "auto", "resident", "--no-peers", "--turns=3"
    rows = rows_of(run_python("-m", "benchmarks", *arguments, cwd=ROOT))
    assert rows["held-out shapes, microseconds a step"] == ["`table`"]
    assert rows["hotloop resident"] == ["-"] and rows["hotloop's plan"] == ["layered"]
    for name in ("hotloop", "seconds to compile, hotloop", "peak MB, hotloop"):
        assert float(rows[name][0].replace(",", "")) > 0


def test_inference_is_timed_and_a_failure_costs_only_its_own_result(capsys):
    inference = workloads("cuda")["inference"]
    small, missing = dataclasses.replace(inference, batch_size=128), Form("missing", "eager")
    (race,) = run_races({small: [missing, AUTO]}, "cpu", turns=1, most_processes=2)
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


def test_the_tables_of_a_whole_run_on_a_gpu():
    races = []
    for workload in workloads("cuda").values():
        forms = hotloop_forms(workload, ["auto", "layered"]) + peer_forms(workload, "cuda")
        seconds = {form: 1e-5 * (1 + index) for index, form in enumerate(forms)}
        races.append(Race(workload, forms, seconds, {form: 1e-4 + seconds[form] for form in forms}))
    races[0].failed.add(Form("jax", "scan"))
    del races[0].step_seconds[Form("jax", "scan")]
    limits = Ceilings({"tf32": SWEEP.flops / 1e-5, "bfloat16": 1e15}, 1e12)
    main, held_out, inference = map(rows_of, report.tables(races, AUTO, limits).split("\n\n"))
    assert main["microseconds a step"][:3] == ["`tiny`", "`sweep`", "`mlp`"]
    assert main["hotloop layered"][:3] == ["20.0", "-", "20.0"] and main["jax scan"][0] == "failed"
    assert main["**fastest peer / hotloop**"][:3] == ["-", "**3.00x**", "**4.00x**"]
    assert main["hotloop's share of the hardware's limit"][:2] == ["0.39%", "100%"]
    assert len(held_out["hotloop"]) == 6 and inference["hotloop"] == ["10.0", "110.0"]


def test_percentages_have_no_exponent():
    found = map(report.percentage, [3e-7, 0.0003, 0.0513, 0.0999, 0.34, 0.996, 1.23])
    assert list(found) == ["0.00003%", "0.03%", "5.1%", "10%", "34%", "100%", "123%"]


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
    for found, expected in zip(parameters, alone, strict=True):
        assert_close(found[member].detach(), expected.detach(), "float32")


def test_the_count_of_operations():
    assert TINY.flops == 2 * 64 * (2 * 16 * 64 + 3 * 64 * 64 + 3 * 64)
    assert SWEEP.flops == 256 * TINY.flops
    assert workloads("cuda")["inference"].flops == 2 * 262_144 * (32 * 64 + 3 * 64 * 64 + 64 * 3)
