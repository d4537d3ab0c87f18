"""CIFAR-10 by the clock of its speed records: python -m benchmarks.speedrun DATA

The clock starts with the images on the device, the kernels compiled and the weights reset. It
covers whitening, augmentation, training and predicting the classes of the scored images.
"""

import argparse
import ast
import dataclasses
import importlib.metadata
import platform
import statistics
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import hotloop as hl
from benchmarks import machine
from benchmarks.workloads import Array
from hotloop._backends.selection import driver_version
from hotloop._data.dataset import Part
from hotloop._images.encode.inputs import arranged, shape_of_arrays
from hotloop._images.train.speedrun import Speedrun
from hotloop._reading import read_dataset

_WARM_UP_RUNS = 2


class Images(NamedTuple):
    x: Array
    labels: Array


class Result(NamedTuple):
    accuracy: float
    # In seconds.
    whitening: float
    training: float
    predicting: float

    @property
    def seconds(self) -> float:
        return self.whitening + self.training + self.predicting


def read(path: Path, held_out: int) -> tuple[Images, Images]:
    """Those to train on, and those to score: the test part, or the others' last `held_out`."""
    dataset = read_dataset(path)
    main, test = dataset.main, dataset.test
    if not isinstance(main, Part) or not (held_out or isinstance(test, Part)):
        raise SystemExit(f"{path} must be CIFAR-10's binary version, or arrays with a test part")
    if not 0 <= held_out < len(main.x):
        raise SystemExit(f"--held-out must leave some of the {len(main.x):,} training images")
    classes, shape = np.unique(main.targets), shape_of_arrays(main, "the speedrun")

    def images(part: Any, rows: slice) -> Images:
        x = np.ascontiguousarray(arranged(part.x[rows], shape))
        return Images(x, np.searchsorted(classes, part.targets[rows].ravel()))

    if held_out:
        return images(main, slice(-held_out)), images(main, slice(-held_out, None))
    return images(main, slice(None)), images(test, slice(None))


def settings_of(text: str) -> Speedrun:
    """From changes such as "steps=230, widths=(64, 192, 256)"."""
    try:
        call: Any = ast.parse(f"settings({text})", mode="eval").body
        if call.args:
            raise ValueError("each needs a name")
        changes = {each.arg: ast.literal_eval(each.value) for each in call.keywords}
        return Speedrun(**changes)
    except (SyntaxError, ValueError, TypeError, AttributeError) as error:
        names = ", ".join(field.name for field in dataclasses.fields(Speedrun))
        raise SystemExit(f"cannot set {text!r}: {error}. The settings are {names}") from error


def _on_device(x: Array, device: str) -> Any:
    if device == "cpu":
        return x
    import torch

    placed = torch.as_tensor(x, device=device)
    torch.cuda.synchronize()
    return placed


def timed_run(
    settings: Speedrun, model: hl.Model, x: Any, y: Array, scored: Any
) -> tuple[Array, list[float]]:
    """The predicted classes, and the seconds of each phase. Each call waits for the device."""
    marks = [time.perf_counter()]
    settings.whiten(model, settings.sample(x))
    marks.append(time.perf_counter())
    model.fit(x, y, progress=False, **settings.fit_options)
    marks.append(time.perf_counter())
    predicted = model.predict_classes(scored, views=settings.views)
    marks.append(time.perf_counter())
    return predicted, np.diff(marks).tolist()


def measure(
    settings: Speedrun, training: Images, scored: Images, seeds: Sequence[int], device: str
) -> list[Result]:
    classes = int(training.labels.max()) + 1
    settings = settings.suited_to(training.x.shape, classes)
    model = settings.model(settings.sample(training.x), classes, device=device)
    print(f"{settings}\n{model}", flush=True)
    data = _on_device(training.x, device), training.labels, _on_device(scored.x, device)
    for _ in range(_WARM_UP_RUNS):
        timed_run(settings, model.reset(), *data)
    results = []
    for seed in seeds:
        frozen = model.frozen  # the first layer's bias is drawn anew too
        model.unfreeze().reset(seed).freeze(*frozen).weights()  # reading them waits for the reset
        predicted, seconds = timed_run(settings, model, *data)
        results.append(result := Result(float(np.mean(predicted == scored.labels)), *seconds))
        print(f"seed {seed}: {result.accuracy:.2%} in {result.seconds:.4f} s", flush=True)
    if (views := settings.views) and views.below is not None:
        chances = model.predict_proba(data[2])
        print(
            f"In the last run, {np.mean(chances.max(axis=1) < views.below):.1%} of the images got "
            f"views; without any it has {np.mean(chances.argmax(axis=1) == scored.labels):.2%}."
        )
    return results


def summary(results: Sequence[Result]) -> str:
    def spread(values: list[float], unit: str, digits: int) -> str:
        deviation = statistics.stdev(values) if len(values) > 1 else float("nan")
        mean, *others = statistics.mean(values), deviation, min(values), max(values)
        shown = (f"{each:.{digits}f}" for each in others)
        return f"{mean:.{digits}f}{unit} " + "(deviation {}, from {} to {})".format(*shown)

    phases = zip(Result._fields[1:], np.mean(results, axis=0)[1:], strict=True)
    return (
        f"Mean of {len(results)} runs: {spread([100 * r.accuracy for r in results], '%', 3)} "
        f"in {spread([r.seconds for r in results], ' s', 4)}\n"
        + ", ".join(f"{name} {1000 * seconds:.1f} ms" for name, seconds in phases)
    )


def _versions(device: str) -> str:
    versions = [f"hotloop {hl.__version__}", f"Python {platform.python_version()}"]
    versions.append(f"NumPy {np.__version__}")
    if device == "cuda":
        from hotloop._backends.cuda.compiler import compiler_version

        versions.append("NVRTC {}.{}".format(*compiler_version()))
        versions.append(f"cuda-bindings {importlib.metadata.version('cuda-bindings')}")
        versions.append(f"a driver for CUDA {driver_version()}")
    return ", ".join(versions)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="cifar-10-binary.tar.gz, or an NPZ file")
    parser.add_argument("--runs", type=int, default=50)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument(
        "--held-out", type=int, default=0, metavar="N",
        help="for tuning: score the last N training images, and train on the others",
    )  # fmt: skip
    parser.add_argument(
        "--set", action="append", metavar="NAME=VALUE,...",
        help="change settings, as in 'steps=230,lr=0.2'; each --set is a variant of its own",
    )  # fmt: skip
    options = parser.parse_args(arguments)
    if options.runs < 1:
        parser.error("--runs must be at least 1")
    variants = [(text, settings_of(text)) for text in options.set or [""]]
    print(f"{machine.describe(options.device)}; {_versions(options.device)}")
    training, scored = read(options.data, options.held_out)
    kind = "held-out" if options.held_out else "test"
    print(f"{len(training.x):,} training images, and {len(scored.x):,} {kind} images")
    seeds = range(options.first_seed, options.first_seed + options.runs)
    summaries = [
        f"{text or 'The usual settings'}\n"
        + summary(measure(settings, training, scored, seeds, options.device))
        for text, settings in variants
    ]
    print("", *summaries, sep="\n")


if __name__ == "__main__":
    main()
