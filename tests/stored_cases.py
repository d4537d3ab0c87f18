"""One small file of each kind that users store: how it is written, and what is asked of it.

`python tests/stored_cases.py FOLDER` writes them with their answers, for a new format version.
The folder of a released version is never written again.
"""

import contextlib
import itertools
import json
import pickle
import shutil
import signal
import sys
import tempfile
from pathlib import Path
from unittest import mock

import every_operation
import numpy as np
from every_operation import numbers
from PIL import Image
from support import joined

import hotloop as hl
from hotloop import losses, nn, optim
from hotloop._images.train.speedrun import Speedrun
from hotloop._model.pacing import Pacer
from hotloop._tables.train import search

IMAGES, ROWS, LABELS = numbers(16, 2, 6, 6), numbers(16, 3), np.arange(16) % 3
EVERY_LAYER = [
    nn.Normalize([0.25, -0.5], [2, 0.5]),
    nn.Conv2d(2, (3, 2), stride=(1, 2), padding=(2, 1), dilation=(2, 1), bias=False, init="he"),
    nn.BatchNorm(eps=1e-3, momentum=0.25),
    nn.GELU(),
    nn.MaxPool2d(2, stride=1, padding=(0, 1)),
    nn.Residual([nn.Conv2d(2, 3, padding="same"), nn.SiLU()]),
    nn.AvgPool2d(2, padding=1, ceil_mode=True, count_include_pad=False),
    nn.Residual([nn.GlobalAvgPool2d(), nn.Dense(4, init="glorot")], [nn.Flatten(), nn.Dense(4)]),
    nn.LeakyReLU(0.2),
    nn.QuatNorm(),
    nn.Tanh(),
    nn.Dropout(0.25),
    nn.Sigmoid(),
    nn.ReLU(),
    nn.Dense(3, bias=False),
    nn.Softmax(),
]
SMALL = [nn.Dense(4), nn.Tanh(), nn.Dropout(0.25), nn.Dense(3)]
# The layers, the inputs, the targets and the other options.
MODELS = {
    "every-layer": (
        EVERY_LAYER,
        IMAGES,
        LABELS,
        {
            "loss": losses.CrossEntropy(label_smoothing=0.1, class_weights=[1, 2, 0.5]),
            "optimizer": optim.AdamW(optim.Cosine(0.05, 20, 3), (0.8, 0.9), decay_biases=False),
            "precision": "float64",
            "seed": 2**64 - 1,
        },
    ),
    "plateau": (
        SMALL,
        ROWS,
        ROWS**2,
        {
            "loss": losses.Huber(0.5),
            "optimizer": optim.SGD(
                optim.Plateau(0.1, 0.5, patience=1, threshold=0.9, min_lr=0.01), 0.9, True, 0.01
            ),
            "precision": "float32",
        },
    ),
    **{
        loss: (SMALL, ROWS, ROWS > 0, {"loss": loss, "optimizer": each, "precision": "float32"})
        for loss, each in (
            ("binary_cross_entropy", optim.Adam(0.01, eps=1e-6, weight_decay=0.1)),
            ("mae", optim.SGD(0.1)),
            ("sum_of_squares", optim.SGD(0.01)),
        )
    },
}


def write_model(path):
    layers, x, y, options = MODELS[path.stem]
    model = hl.Model(layers, x.shape[1:], device="cpu", **options)
    model.fit(x, y, epochs=4, batch_size=6)
    model.save(path)


def use_model(path, device):
    model, (_, x, y, _) = hl.load(path, device), MODELS[path.stem]
    actual = {"weights": joined(model.weights()), "outputs": model.predict(x[:4]), "lr": model.lr}
    loss = model.fit(x, y, epochs=2, batch_size=6).loss
    return model.precision, actual | {"loss": loss, "later weights": joined(model.weights())}


def sales(rows):
    lines = ["id;price;share;day;at;took;town;size"]
    for n in range(rows):
        price = "tbc" if n == 3 else f"{n % 7 + 1}.{n * 37 % 900 + 100},5"
        day, at = f"{n * 5 % 28 + 1}/{n % 12 + 1}/{2020 + n % 3}", f"{n * 7 % 24}:30"
        town, size = ["Ayr", "Växjö", "", "Ayr"][n % 4], ["007", "large"][n % 7 > 3]
        lines.append(f"{n + 1};{price};0,{n * 13 % 10}5;{day};{at};{n + 25}:10:00;{town};{size}")
    return "\n".join(lines)


# Only what the model remembers settles the point, the dates' order and "tbc".
NEW_SALES = """town;took;at;day;share;price
VÄXJÖ;30:00:00;9:15;03/04/2021;1;2.500
;26:00:00;23:00;05/06/2022;0;tbc
"""
PICTURES = [Image.fromarray(each) for each in np.uint8(80 * numbers(8, 3, 4, 3) + 128)]
TRAINING = {"model": "mlp:3", "epochs": 5, "lr": 0.03, "validation": 0}


def write_table_pipeline(path):
    (table := path.with_suffix(".csv")).write_text(sales(24), "utf-8")
    hl.train(table, missing="tbc", device="cpu", precision="float32", **TRAINING).save(path)
    table.unlink()


def use_table_pipeline(path, device):
    (table := path.with_suffix(".csv")).write_text(NEW_SALES, "utf-8")
    precision, actual = _use_classifier(pipeline := hl.load(path, device), table)
    return precision, actual | {"inputs": pipeline.encode(table), "columns": list(pipeline.columns)}


def write_image_pipeline(path):
    data = PICTURES, ["cat", "dög"] * 4
    hl.train(data, device="cpu", precision="float32", **TRAINING).save(path)


def use_image_pipeline(path, device):
    return _use_classifier(hl.load(path, device), [*PICTURES[:2], Image.new("L", (50, 20), 200)])


def _use_classifier(pipeline, data):
    actual = {"labels": pipeline.predict(data), "probabilities": pipeline.predict_proba(data)}
    return pipeline.model.precision, actual | {"classes": pipeline.classes}


def write_array_pipeline(path):
    hl.train((ROWS + 100, 1000 * ROWS[:, :2] ** 2), device="cpu", **TRAINING).save(path)


def use_array_pipeline(path, device):
    pipeline = hl.load(path, device)
    return pipeline.model.precision, {"predictions": pipeline.predict(ROWS[:4] + 100)}


@contextlib.contextmanager
def interrupted_after(steps):
    counter = itertools.count(1)

    def run_some(pacer, most, original=Pacer.run_some):
        if pacer._program.feeds[0].settings.values and next(counter) == steps:
            signal.raise_signal(signal.SIGINT)
        return original(pacer, 1)

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    with mock.patch.object(Pacer, "run_some", run_some), contextlib.suppress(KeyboardInterrupt):
        yield
    signal.signal(signal.SIGINT, before)


def _fit(path, device, resume):
    layers = [nn.Conv2d(2, 3), nn.Tanh(), nn.GlobalAvgPool2d(), nn.Dropout(0.25), nn.Dense(3)]
    options = {"loss": "cross_entropy", "optimizer": optim.Adam(optim.Cosine(0.1))}
    model = hl.Model(layers, (2, 6, 6), device=device, precision="float64", **options)
    history = model.fit(
        IMAGES,
        LABELS,
        epochs=5,
        batch_size=6,
        validation=(IMAGES[:5], LABELS[:5]),
        sample_weight=1 + LABELS,
        augment=["flip", "crop"],
        patience=9,
        checkpoint=path,
        resume=resume,
    )
    return model.precision, {"weights": joined(model.weights()), **_lists_of(history)}


def _lists_of(history):
    lists = {name: each for name, each in vars(history).items() if isinstance(each, list)}
    return lists | history.terms | history.metrics


def write_checkpoint(path):
    with interrupted_after(7):  # an epoch has 3
        _fit(path, "cpu", resume=False)


def use_checkpoint(path, device):
    return _fit(path, device, resume=True)


def _train(path, device, resume):
    """On a table without a header."""
    options = {"batch_size": 6, "precision": "float64", "checkpoint": path, "resume": resume}
    pipeline = hl.train(ROWS, 3, device=device, **TRAINING, **options)
    return "float64", {"loss": pipeline.history.loss, "predictions": pipeline.predict(ROWS[:4])}


def write_pipeline_checkpoint(path):
    with interrupted_after(7):
        _train(path, "cpu", resume=False)


def use_pipeline_checkpoint(path, device):
    return _train(path, device, resume=True)


def _sweep(path, device, resume):
    model = hl.Model(SMALL, 3, optimizer=optim.SGD(), device=device, precision="float64")
    options = {"epochs": 2, "batch_size": 3, "folds": 2, "checkpoint": path, "resume": resume}
    return hl.sweep(model, ROWS, ROWS**2, grid={"lr": [0.1, 1e200], "seed": [5]}, **options)


def write_sweep(path):
    _sweep(path, "cpu", resume=False)
    for unfinished in (1, 3):
        (path / f"member-{unfinished}.safetensors").unlink()


def use_sweep(path, device):
    finished = {file: file.stat().st_ino for file in path.iterdir()}
    result = _sweep(path, device, resume=True)
    return "float64", {
        "kept": [file.stat().st_ino == before for file, before in finished.items()],
        "diverged": [member["diverged"] for member in result.members],
        "scores": [member["score"] for member in result.members[:2]],
        "outputs": result.ensemble.predict(ROWS[:4]),
    }


TARGETS = {"classifier": np.array(["b", "c", "a"])[LABELS], "regressor": ROWS[:, 0] ** 2}


def write_estimator(path):
    from hotloop.sklearn import MLPClassifier, MLPRegressor

    options = {"hidden_layer_sizes": 3, "batch_size": 6, "random_state": 0, "device": "cpu"}
    options |= {"learning_rate_init": 0.05, "dropout": 0.25, "tol": 9, "n_iter_no_change": 1}
    if path.stem == "classifier":
        estimator = MLPClassifier(class_weight={"a": 2}, **options)
    else:
        estimator = MLPRegressor(solver="sgd", learning_rate="invscaling", **options)
    path.write_bytes(pickle.dumps(estimator.fit(ROWS, TARGETS[path.stem])))


def use_estimator(path, device):
    estimator = pickle.loads(path.read_bytes()).set_params(device=device)
    actual = {"predictions": estimator.predict(ROWS[:4])}
    estimator.partial_fit(ROWS, TARGETS[path.stem])
    return "float64", actual | {"loss": estimator.loss_curve_, "later weights": estimator.coefs_[0]}


SHOPS = {"shop": [f"s{n % 36}" for n in range(72)], "x": numbers(72)}
# Skewed, and without a function whose last bit differs between machines.
SHOP_SALES = 99 / (3 + np.arange(72) * 5 % 72) + np.arange(72) % 36 / 8


def _search(path, device, resume):
    options = {"effort": 1, "folds": 2, "epochs": 3, "precision": "float64", "threads": 1}
    data = SHOPS, SHOP_SALES
    pipeline = hl.train(data, device=device, checkpoint=path, resume=resume, **options)
    return "float64", {"bounds": np.array(pipeline.predict_interval(SHOPS))[:, :4]}


def write_search_checkpoint(path):
    def one_member(spec, members, *others, train=search.train_members):
        train(spec, members[:1], *others)
        raise KeyboardInterrupt

    with (
        mock.patch.object(search, "train_members", one_member),
        contextlib.suppress(KeyboardInterrupt),
    ):
        _search(path, "cpu", resume=False)


def write_table_estimator(path):
    from hotloop.sklearn import TableRegressor

    estimator = TableRegressor(
        effort=1, folds=2, epochs=3, device="cpu", precision="float32", random_state=0
    )
    path.write_bytes(pickle.dumps(estimator.fit(ROWS, TARGETS["regressor"])))


def use_table_estimator(path, device):
    estimator = pickle.loads(path.read_bytes()).set_params(device=device)
    return "float32", {"bounds": np.array(estimator.predict_interval(ROWS[:4], 0.5))}


def write_module(path):
    every_operation.trained("cpu").save(path)


def use_module(path, device):
    model, x, y = hl.load(path, device), every_operation.X, every_operation.Y
    actual = {f"output {name}": each[:3] for name, each in model.predict(x).items()}
    actual |= {f"score {name}": each for name, each in model.evaluate(x, y).items()}
    actual["decoded"] = model.apply(lambda net, x: net.decoder(net.encoder(x)), x[0][:2])
    actual |= _lists_of(model.fit(x, y, epochs=2, batch_size=5))
    return "float64", actual | {"frozen": model.frozen, "later weights": joined(model.weights())}


class Autoencoder(nn.Module):
    def __init__(self):
        self.encoder, self.decoder = nn.Dense(2), nn.Dense(3)

    def forward(self, x):
        return self.encoder(x)


def _minimize(path, device, resume):
    model = hl.Model(
        Autoencoder(), 3, optimizer=optim.Adam(0.1), device=device, precision="float64"
    )
    options = {"validation": ROWS[:5], "average": 0.5, "patience": 9, "monitor": "error"}
    options |= {"epochs": 5, "batch_size": 6, "checkpoint": path, "resume": resume}
    history = model.minimize(every_operation.autoencoder, ROWS, **options)
    return "float64", {"weights": joined(model.weights()), **_lists_of(history)}


def write_minimize_checkpoint(path):
    with interrupted_after(7):
        _minimize(path, "cpu", resume=False)


def use_minimize_checkpoint(path, device):
    return _minimize(path, device, resume=True)


class Field(nn.Module):
    def __init__(self):
        self.grid = nn.HashGrid(3, 2, 2**5, 2, 1.5, "smoothstep")
        self.encodings = [nn.Frequencies(2), nn.FourierFeatures(2, 1.5), nn.SphericalHarmonics(2)]
        self.siren = nn.Sequential(nn.Dense(4, init="siren"), nn.Sine(), nn.Dense(1))

    def forward(self, x):
        point = nn.sigmoid(x)
        parts = [1000 * self.grid(point), *(each(point) for each in self.encodings)]
        u = self.siren(np.concatenate(parts, axis=1))
        return np.concatenate([u, hl.grad(u, x)[:, :1]], axis=1)


def write_field(path):
    model = hl.Model(Field(), 3, optimizer=optim.LBFGS(3), device="cpu", precision="float64")
    model.fit(ROWS, ROWS[:, :2], epochs=2, batch_size=len(ROWS))
    model.save(path)


def use_field(path, device):
    model = hl.load(path, device)
    actual = {"outputs": model.predict(ROWS[:4])}
    history = model.fit(ROWS, ROWS[:, :2], epochs=2, batch_size=len(ROWS))
    return "float64", actual | {"loss": history.loss}


def write_spatial(path):
    layers = [
        nn.Conv2d(4, 2, groups=2),
        nn.GroupNorm(2),
        nn.Upsample(2, "bilinear", align_corners=True),
    ]
    layers += [nn.ConvTranspose2d(6, 2, stride=2, output_padding=1, groups=2), nn.GlobalMaxPool2d()]
    layers += [lambda x: x.reshape(-1, 2, 3), nn.Conv1d(3, 2)]
    model = hl.Model(
        layers, IMAGES.shape[1:], loss="cross_entropy", device="cpu", precision="float64"
    )
    model.save(path)


def use_spatial(path, device):
    model, masks = hl.load(path, device), np.stack([LABELS, LABELS[::-1]], axis=1)
    return "float64", {"outputs": model.predict(IMAGES[:2]), **model.evaluate(IMAGES, masks)}


def write_muon(path):
    muon = optim.Muon(0.1, steps=3, rescale=True)
    layers = [nn.Dense(5), nn.Tanh(), nn.Dense(2)]
    model = hl.Model(layers, 3, optimizer=muon, device="cpu", precision="float64")
    model.fit(ROWS, ROWS[:, :2], epochs=1, batch_size=6)
    model.save(path)


def use_muon(path, device):
    model = hl.load(path, device)
    return "float64", {"loss": model.fit(ROWS, ROWS[:, :2], epochs=2, batch_size=6).loss}


PATTERNS = (np.arange(12 * 64).reshape(12, 1, 8, 8) ** 2 % 251).astype(np.uint8)


def write_speedrun(path):
    options = {"device": "cpu", "precision": "float64", "validation": 0, "augment": []}
    pipeline = hl.train((PATTERNS, np.arange(12) % 3), model=Speedrun((2,), steps=3), **options)
    pipeline.views = hl.Views(below=0.99)
    pipeline.save(path)


def use_speedrun(path, device):
    return "float64", {"probabilities": hl.load(path, device).predict_proba(PATTERNS[:3])}


def write_pickled_model(path):
    model = hl.Model([nn.Dense(2), np.sin], 3, device="cpu", precision="float64")
    model.fit(ROWS, ROWS[:, :2], epochs=1, batch_size=6)
    path.write_bytes(pickle.dumps(model))


def use_pickled_model(path, device):
    model = pickle.loads(path.read_bytes()).to(device)
    actual = {"outputs": model.predict(ROWS[:4])}
    return "float64", actual | {"loss": model.fit(ROWS, ROWS[:, :2], epochs=2, batch_size=6).loss}


def write_pickled_pipeline(path):
    options = TRAINING | {"epochs": 2, "validation": 0.25, "precision": "float64"}
    path.write_bytes(pickle.dumps(hl.train((ROWS, TARGETS["classifier"]), device="cpu", **options)))


def use_pickled_pipeline(path, device):
    pipeline = pickle.loads(path.read_bytes()).to(device)
    precision, actual = _use_classifier(pipeline, ROWS[:4])
    return precision, actual | _lists_of(pipeline.history) | {"score": pipeline.validation["loss"]}


# Each file's writer, and its user, which gives the precision and the answers.
IN_FORMAT_1 = {
    **{f"{name}.safetensors": (write_model, use_model) for name in MODELS},
    "table-pipeline.safetensors": (write_table_pipeline, use_table_pipeline),
    "image-pipeline.safetensors": (write_image_pipeline, use_image_pipeline),
    "array-pipeline.safetensors": (write_array_pipeline, use_array_pipeline),
    "model.checkpoint": (write_checkpoint, use_checkpoint),
    "pipeline.checkpoint": (write_pipeline_checkpoint, use_pipeline_checkpoint),
    "sweep.checkpoint": (write_sweep, use_sweep),
    **{f"{name}.pickle": (write_estimator, use_estimator) for name in TARGETS},
}
FILES = IN_FORMAT_1 | {
    "module.safetensors": (write_module, use_module),
    "minimize.checkpoint": (write_minimize_checkpoint, use_minimize_checkpoint),
    "model.pickle": (write_pickled_model, use_pickled_model),
    "pipeline.pickle": (write_pickled_pipeline, use_pickled_pipeline),
    "field.safetensors": (write_field, use_field),
    "spatial.safetensors": (write_spatial, use_spatial),
    "muon.safetensors": (write_muon, use_muon),
    "speedrun.safetensors": (write_speedrun, use_speedrun),
    "search.checkpoint": (write_search_checkpoint, lambda *where: _search(*where, resume=True)),
    "table-regressor.pickle": (write_table_estimator, use_table_estimator),
}


def answers(path, device):
    """From a copy, since resuming writes to a checkpoint."""
    with tempfile.TemporaryDirectory() as folder:
        copy = (shutil.copytree if path.is_dir() else shutil.copy)(path, Path(folder, path.name))
        return FILES[path.name][1](copy, device)


def write_all(folder):
    folder.mkdir()
    lines = []
    for name, (write, _) in FILES.items():
        write(folder / name)
        for key, values in answers(folder / name, "reference")[1].items():
            lines.append(f'"{name}: {key}": {json.dumps(np.asarray(values).tolist())}')
    (folder / "answers.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    write_all(Path(sys.argv[1]))
