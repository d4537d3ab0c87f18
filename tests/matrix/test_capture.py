"""Recordings, and the memory pool."""

import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from matrix_cases import assert_exact

import hotloop as hl
from hotloop import Matrix
from hotloop._backends.memory import Buffer
from hotloop._matrix.pool import Pool, mark_as_lent
from hotloop._matrix.queue import queue_for


def test_a_replay_has_the_bits_of_the_calls(device):
    def start():
        shapes = (2, 3, 8, 8), (4, 3, 3, 3), (5, 64)
        return [Matrix.uniform(shape, -1, 1, seed=1, device=device) for shape in shapes]

    def step(x, w, dense):
        y = hl.ops.conv2d(x, w, padding=1)
        dx, dw, _ = hl.ops.conv2d_backward(x, w, y.sigmoid_derivative(), padding=1)
        w -= 0.01 * dw
        x += hl.ops.col2im(hl.ops.im2col(dx, 2), 8, 2) / 100
        features = hl.ops.avg_pool2d(y, 2).reshape(2, -1)
        scores = hl.ops.dense(features, dense).sigmoid()
        dense[:, ::2] -= (scores.T @ features)[:, 1::2] / scores.sum()
        return scores.sum(axis=0)

    called, replayed = start(), start()
    with hl.capture(device) as recording:
        result = step(*replayed)
    for times in (1, 3):
        recording.replay(times)
        expected = [step(*called) for _ in range(times)][-1]
        for actual, wanted in zip([result, *replayed], [expected, *called], strict=True):
            assert_exact(actual, wanted.numpy())


def test_nothing_runs_until_a_replay(device):
    x, rate = Matrix([1, 2], device), Matrix(1, device)
    with hl.capture(device) as recording:
        x += rate
        twice = x + x + Matrix.zeros(2)
        assert "after a replay" in repr(twice)
    with hl.capture(device) as later:
        total = twice.sum()
    assert x.numpy().tolist() == [1, 2]
    for use in (twice.numpy, twice.sigmoid, twice.__dlpack__, lambda: twice.copy_from([1, 2])):
        with pytest.raises(hl.InputError, match="no values until a replay"):
            use()
    with pytest.raises(hl.InputError, match="replay that one first"):
        later.replay()
    recording.replay()
    assert twice.numpy().tolist() == [4, 6]
    x.copy_from([10, 20])
    rate.fill(5)
    recording.replay()
    later.replay()
    assert total == 80


def test_each_replay_draws_anew_without_a_seed(device):
    with hl.capture(device) as recording:
        fresh, seeded = Matrix.uniform(50), Matrix.uniform(50, seed=3)
    drawn = []
    for _ in range(3):
        recording.replay()
        drawn.append(fresh.numpy())
        assert_exact(seeded, Matrix.uniform(50, seed=3, device=device).numpy())
    assert len(np.unique(drawn)) == 150


@pytest.mark.unguarded
def test_a_recording_keeps_its_memory_and_reuses_its_own(device):
    x, offset = Matrix.zeros(1000, device), Matrix.zeros(1000, device).fill(1)
    with hl.capture(device) as recording:
        y = x + offset
        for _ in range(99):
            y = y + offset
    del offset
    gc.collect()
    bystanders = [Matrix.zeros(1000, device).fill(7) for _ in range(10)]
    recording.replay()
    assert len(recording._tape.owners) == 4
    del recording
    bystanders += [Matrix.zeros(1000, device).fill(7) for _ in range(10)]
    assert y.sum() == 100_000 and all(each.sum() == 7000 for each in bystanders)


def test_what_cannot_be_recorded(device):
    x, other = Matrix([1, 2], device), "cpu" if device == "reference" else "reference"
    elsewhere = x.to(other)
    with hl.capture(device) as empty:
        pass
    empty.replay()
    for mistake, message in (
        (x.numpy, "a copy to host memory"),
        (lambda: float(x.sum()), "a copy to host memory"),
        (lambda: x.copy_from([3, 4]), "a copy from host memory; do that before or between"),
        (lambda: hl.ops.add(x, np.ones(2)), "host arrays"),
        (lambda: x.copy_from(elsewhere), f"a copy from {other}"),
        (lambda: elsewhere + 1, f"capture is for {x.device}, not for {other}"),
        (lambda: hl.capture(device).__enter__(), "inside another"),
        (empty.replay, "a replay"),
        (x.__dlpack__, "sharing"),
    ):
        with pytest.raises(hl.InputError, match=message), hl.capture(device) as recording:
            x.fill(0)
            mistake()
        with pytest.raises(hl.InputError, match="cannot be replayed"):
            recording.replay()
    assert x.sum() == 3


def test_another_thread_is_not_recorded(device):
    x = Matrix.zeros(3, device)
    with hl.capture(device) as recording:
        thread = threading.Thread(target=x.fill, args=[1])
        thread.start()
        thread.join()
        x *= 2
    recording.replay(2)
    hl.synchronize(device)
    assert x.sum() == 12


@pytest.mark.unguarded
def test_a_loop_allocates_only_at_first(device, monkeypatch):
    x, reserved = Matrix.zeros((100, 100), device), []
    backend, original = x._queue.backend, x._queue.backend.reserve
    monkeypatch.setattr(backend, "reserve", lambda n: reserved.append(n) or original(n))
    for _ in range(100):
        x = x.T * 1 + 1
    assert len(reserved) <= 3 and x.sum() == 100**3


@pytest.mark.unguarded
def test_the_pool_is_bounded_and_waits_for_borrowers():
    live, waits = weakref.WeakSet(), []

    def reserve(nbytes):
        live.add(buffer := Buffer(0, (nbytes,), np.uint8, object()))
        return buffer

    pool = Pool(reserve, 4096, lambda: waits.append(1))
    for nbytes in range(0, 6000, 100):
        assert nbytes <= pool.take(nbytes).buffer.shape[0] <= nbytes + 512
        assert sum(buffer.shape[0] for buffer in live) <= 4096
    mark_as_lent(pool.take(3000))
    assert not waits and pool.take(3000) and waits == [1] and pool.take(3000) and waits == [1]


@pytest.mark.unguarded
def test_spare_memory_is_given_up_on_request_and_when_it_is_short(device):
    def run_short():
        with pytest.raises(hl.OutOfMemoryError):
            hl.Model([hl.nn.Dense(2**24)], 2**24, device=device)

    for release in (hl.release_memory, run_short):
        spare = weakref.ref(Matrix.zeros(1000, device)._view.owner.buffer)
        hl.ops.max_pool2d(np.ones((1, 2, 2)), 2, device=device)
        assert spare() and queue_for(device).programs.by_last_use
        with ThreadPoolExecutor(1) as other_thread:
            other_thread.submit(release).result()
        assert not spare() and not queue_for(device).programs.by_last_use


@pytest.mark.unguarded
def test_a_result_keeps_nothing_of_its_recording(device):
    x = Matrix.zeros(1000, device).fill(2)
    with hl.capture(device) as recording:
        loss = (x * x).sum()
    recording.replay()
    used = [weakref.ref(block.buffer) for block in recording._tape.owners.values()]
    del recording, x
    hl.release_memory()
    assert sum(bool(each()) for each in used) == 1 and loss == 4000


@pytest.mark.unguarded
def test_threads_record_replay_and_lend_at_once(device):
    def double(start):
        w, twice = Matrix([[start]], device), Matrix([[2]], device)
        for _ in range(10):
            with hl.capture(device) as recording:
                w @= twice
            recording.replay(2)
            (w + 1).__dlpack__()
        return w.item()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(double, range(8))) == [start * 4**10 for start in range(8)]
