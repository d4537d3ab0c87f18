"""`hotloop.sklearn` against scikit-learn's own MLPs, at the same settings, on real data."""

import statistics
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from hotloop._data.dataset import Part
from hotloop._reading import read_dataset

_MNIST_EPOCHS = 10


class Problem(NamedTuple):
    name: str
    estimator: str
    settings: dict[str, Any]
    training: tuple[Any, Any]
    test: tuple[Any, Any]


def _mnist(folder: Path) -> Iterator[Problem]:
    dataset = read_dataset(folder)
    for dtype in ("float64", "float32"):
        pairs = []
        for part in (dataset.main, dataset.to_score):
            assert isinstance(part, Part)
            pairs.append((part.x.reshape(len(part.x), -1).astype(dtype) / 255, part.targets))
        yield Problem(f"MNIST, {dtype}", "MLPClassifier", {"max_iter": _MNIST_EPOCHS}, *pairs)


def _housing(path: Path) -> Iterator[Problem]:
    """Standardised, the target too, with a fifth held out."""
    import pandas

    frame = pandas.get_dummies(pandas.read_csv(path), dtype=float).sample(frac=1, random_state=0)
    rows = len(frame) * 4 // 5
    frame = ((frame - frame[:rows].mean()) / frame[:rows].std()).fillna(0)
    y, x = frame.pop("median_house_value").to_numpy(), np.ascontiguousarray(frame)
    yield Problem(
        "housing, float64", "MLPRegressor", {}, (x[:rows], y[:rows]), (x[rows:], y[rows:])
    )


def _row(problem: Problem, device: str, rounds: int) -> str:
    from sklearn import neural_network

    import hotloop.sklearn

    def measure(library: Any, **settings: Any) -> tuple[float, float, float]:
        estimator = getattr(library, problem.estimator)(**problem.settings | settings)
        began = time.perf_counter()
        estimator.fit(*problem.training)
        return time.perf_counter() - began, estimator.n_iter_, estimator.score(*problem.test)

    measure(hotloop.sklearn, device=device, max_iter=1)  # compiles
    runs = [
        (
            measure(hotloop.sklearn, device=device, random_state=seed),
            measure(neural_network, random_state=seed),
        )
        for seed in range(rounds)
    ]
    ours, theirs = np.mean(runs, axis=0)
    ratio = statistics.median(other[0] / own[0] for own, other in runs)
    cells = [
        f"{seconds:.2f} | {epochs:.0f} | {score:.4f}" for seconds, epochs, score in (ours, theirs)
    ]
    return f"| {problem.name} | {' | '.join(cells)} | {ratio:.1f}x |"


def table(device: str, rounds: int, mnist: Path | None, housing: Path | None) -> str:
    warnings.filterwarnings("ignore", "Stochastic Optimizer")
    problems = [*(_mnist(mnist) if mnist else ()), *(_housing(housing) if housing else ())]
    lines = [
        "| | hotloop: seconds | epochs | score | scikit-learn: seconds | epochs | score | faster |",
        "| --- | --: | --: | --: | --: | --: | --: | --: |",
        *(_row(problem, device, rounds) for problem in problems),
    ]
    return "\n".join([*lines, ""]) if problems else ""
