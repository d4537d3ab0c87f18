"""The habits of PyTorch, Keras and scikit-learn: each message says what to write, and that runs."""

import ast
import copy
import inspect
import io
import pickle
import re
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch

import hotloop as hl
import hotloop.torch
from hotloop import _hints as hints
from hotloop import losses, nn, optim

X = np.random.default_rng(0).normal(size=(100, 4))
Y = np.arange(100) % 3
FIT = "model.fit(x, y, epochs=1, batch_size=8"
SWEEP = "hl.sweep(model, x, y, grid={'lr': [0.1]}, epochs=1, batch_size=50, validation=(x, y)"
CONVOLUTION = "hl.Model([nn.Conv2d(4, 3), nn.Flatten(), nn.Dense(3)], "

# By the error or the warning: what was written, and a part of what the message says to write.
MISTAKES = {
    AttributeError: {
        "nn.Linear(784, 128)": "nn.Dense(128)",
        "nn.BatchNorm2d(64)": "nn.BatchNorm()",
        "nn.MaxPooling2D()": "nn.MaxPool2d(2)",
        "nn.CrossEntropyLoss()": "loss='cross_entropy'",
        "nn.ModuleList(layers)": "[nn.Dense(8) for",
        "nn.functional.relu": "nn.relu(x)",
        "nn.init.kaiming_normal_": "init='he'",
        "nn.Sequential().add(nn.Dense(3))": "nn.Sequential(*layers)",
        "nn.Sequential(*layers).fit(x, y)": "hl.Model(nn.Sequential(*layers)",
        "Net().parameters()": "hl.Model(",
        "model.layers[0].weight": "model.weights()['0.weight']",
        "model.layers[0].trainable = False": "model.freeze('0.*')",
        "optim.lr_scheduler": "lr=optim.Cosine(",
        "optim.Adam().zero_grad()": "model.train_step(x, y)",
        "model.optimizer.learning_rate = 0.1": "model.lr = ",
        "hl.manual_seed(0)": "seed=1",
        "hl.random.seed(0)": "seed=1",
        "model.compile(optimizer='adam')": "optimizer=optim.Adam()",
        "model.eval()": "model.predict(x)",
        "model.state_dict()": "model.weights()",
        "model.load_state_dict({})": "model.set_weights(",
        "optim.Adam(model.parameters(), lr=1e-3)": "optimizer=optim.Adam(lr=1e-3)",
        "model.score(x, y)": "model.evaluate(x, y)['accuracy']",
        "model.partial_fit(x, y)": "model.train_step(x, y)",
        "model.learning_rate = 0.1": "model.lr = ",
        "model.trainable = False": "model.freeze(",
        "model.stop_training = True": "lambda model, history: True",
        "history.history['loss']": "history.loss",
        "history.best_epoch": "np.argmin(history.val_loss)",
        "history.lr": "rates.append(model.lr)",
        "pipeline.fit(x, y)": "TableRegressor",
        "pipeline.score(x, y)": "pipeline.evaluate(x, y)",
        "hl.callbacks.EarlyStopping": "patience=3",
        "nn.Softplus()": "nn.softplus]",
        "Scaled().c.item()": "model.weights()",
        "model.c = nn.Parameter(1.0)": "attribute of an nn.Module",
        "model.head = nn.Dense(3)": "attribute of an nn.Module",
        "model.named_parameters()": "DistributedDataParallel, wrap the model",
    },
    ImportError: {
        "from hotloop.nn import Linear": "nn.Dense(128)",
        "from hotloop.nn import Dense, functional as F": "nn.relu(x)",
        "from hotloop import Sequential": "hl.Model([nn.Dense(10)]",
    },
    TypeError: {
        "nn.Dense(784, 128)": "nn.Dense(128)",
        "nn.Dense(in_features=784, out_features=10, bias=False)": "nn.Dense(10, bias=False)",
        "nn.Dense(64, False)": "nn.Dense(64, bias=False)",
        "nn.Dense(64, 'relu')": "[nn.Dense(64), nn.ReLU()]",
        "nn.Dense(64, activation='relu')": "[nn.Dense(64), nn.ReLU()]",
        "nn.Dense(64, input_shape=(4,))": "hl.Model(layers, input_shape=",
        "nn.Conv2d(3, 32, 3)": "nn.Conv2d(32, 3)",
        "nn.Conv2d(3, 32, 5, 2, 1)": "nn.Conv2d(32, 5, stride=2, padding=1)",
        "nn.Conv2d(3, 32, kernel_size=3, padding=1)": "nn.Conv2d(32, 3, padding=1)",
        "nn.Conv2d(filters=8, kernel_size=3, strides=2)": "nn.Conv2d(8, 3, stride=2)",
        "nn.Conv2d(32, 3, 2)": "(filters, kernel_size, strides): Write `nn.Conv2d(32, 3, stride=2)",
        "nn.Conv1d(8, 3, 2)": "nn.Conv1d(8, 3, stride=2)",
        "nn.BatchNorm(momentum=0.99, epsilon=1e-3)": "momentum=0.01",
        "nn.LayerNorm((3, 8, 8))": "over the last axis alone",
        "nn.MaxPool2d(2, 2)": "nn.MaxPool2d(2, stride=2)",
        "nn.BatchNorm(64)": "nn.BatchNorm()",
        "nn.GroupNorm(4, 64)": "nn.GroupNorm(4)",
        "nn.ReLU(inplace=True)": "nn.ReLU()",
        "nn.LeakyReLU(0.2, True)": "nn.LeakyReLU(slope=0.2)",
        "nn.Softmax(dim=1)": "nn.softmax(x, axis=1)",
        "nn.Upsample(scale_factor=2)": "nn.Upsample(2)",
        "nn.Embedding(num_embeddings=10, embedding_dim=4)": "nn.Embedding(10, 4)",
        "nn.Parameter([1.0], requires_grad=False)": "nn.Parameter([1.0], trainable=False)",
        "nn.init.Normal(0, 0.02)": "nn.init.Normal(std=0.02)",
        "optim.Adam(net.parameters(), lr=0.01)": "optim.Adam(lr=0.01)",
        "optim.Adam(learning_rate=0.01)": "optim.Adam(lr=0.01)",
        "optim.Adam(beta_1=0.5)": "betas=",
        "optim.Muon(ns_steps=3, adjust_lr_fn='none')": "optim.Muon(steps=3, adjust_lr='none')",
        "optim.Cosine(optim.Adam(), T_max=10)": "optim.Adam(lr=optim.Cosine(",
        "losses.CrossEntropy(weight=[1, 2, 1])": "CrossEntropy(class_weights=[1, 2, 1])",
        "losses.MSE(reduction='sum')": "np.sum(",
        "hl.Model(layers)": "input_shape=x.shape[1:]",
        "hl.Model(layers, 4, random_state=0)": "seed=1",
        "model(x)": "model.predict(x)",
        "model.forward(x)": "training=True",
        "model.fit(x, y, epochs=1)": "batch_size=32",
        "model.fit(x, y, 32, 10)": "epochs=5, batch_size=32",
        "model.fit(torch.utils.data.DataLoader(x), epochs=1)": "model.fit(x, y,",
        f"{FIT}, validation_data=(x, y))": "validation=(x_val, y_val)",
        "model.fit(x, y, epochs=1, validation_split=0.2)": "validation=(x[80:], y[80:])",
        f"{FIT}, verbose=0)": "progress=False",
        f"{FIT}, class_weight={{0: 1, 1: 5}})": "class_weights=[",
        "model.predict(x, batch_size=32)": "model.predict(x)",
        "history['val_loss']": "history.val_loss",
        f"{SWEEP}, patience=3)": "no early stopping",
    },
    hl.InputError: {
        "pipeline.predict(Path().glob('*.jpg'))": "sorted(Path('photos').glob(",
        "model.fit(iter(x), y, epochs=1, batch_size=8)": "np.stack(list(",
        "hl.Model(layers, 4, loss=lambda o, y: abs(o - y)).predict_proba(x)": "softmax(model.",
        "pipeline.predict(io.BytesIO())": "the file's path",
        "nn.Sequential(layers)": "nn.Sequential(*layers)",
        "nn.Dense(3, init='he_normal')": "Did you mean 'he'?",
        "hl.Model(Net, 4)": "write Net(...)",
        "hl.Model([nn.ReLU], 4)": "write ReLU(...)",
        "hl.Model([nn.Dense(3), 'relu'], 4)": "nn.ReLU()]",
        "hl.Model([torch.nn.Linear(4, 3)], 4)": "nn.Dense(128)",
        "hl.Model(net, 4)": "hl.from_torch(net,",
        "hl.Model(layers, (None, 4))": "x.shape[1:]",
        "hl.Model(layers, x.shape).predict(x)": "x.shape[1:]",
        f"{CONVOLUTION}(1, 3, 8, 8))": "x.shape[1:]",
        f"{CONVOLUTION}(28, 28, 1))": "images.transpose(0, 3, 1, 2)",
        f"{CONVOLUTION}(3, 8, 8)).predict(images)": "images.transpose(0, 3, 1, 2)",
        "hl.Model(layers, 4, loss='categorical_crossentropy')": "Did you mean 'cross_entropy'?",
        "hl.Model(layers, 4, loss='mean_squared_error')": "Did you mean 'mse'?",
        "hl.Model(layers, 4, loss=losses.CrossEntropy)": "write CrossEntropy()",
        "hl.Model(layers, 4, loss=torch.nn.CrossEntropyLoss())": "loss='cross_entropy'",
        "hl.Model(layers, 4, loss=torch.nn.functional.mse_loss)": "loss='mse'",
        "hl.Model(layers, 4, loss=torch.nn.KLDivLoss())": "loss=lambda output, y:",
        "hl.Model(layers, 4, optimizer='adam')": "optimizer=optim.Adam(",
        "hl.Model(layers, 4, optimizer=optim.Cosine(0.1))": "optim.Adam(lr=optim.Cosine(",
        "hl.Model(layers, 4, metrics=['accuracy'])": "metrics={",
        "hl.Model(layers, 4).train_step(x, y)": "loss='cross_entropy'",
        "optim.SGD(net.parameters(), 0.1)": "optimizer=optim.Adam(",
        "losses.CrossEntropy(class_weights={0: 1, 1: 5})": "class_weights=[",
        "model.train_step(x, np.array(['a', 'b', 'c'])[y])": "np.unique(y, return_inverse=True)",
        f"{FIT}, validation=0.2)": "validation=(x[80:], y[80:])",
        f"{FIT}, sample_weight={{0: 1, 1: 5}})": "class_weights=[",
        f"{FIT}, callbacks=[object()])": "patience=3",
        "model.set_weights({'0.weight': kernel})": "kernel.T",
        "torch.save(net, 'net.pt'); hl.load('net.pt')": "hl.from_torch(",
        "Path('net.h5').write_bytes(b'\\x89HDF' * 9); hl.load('net.h5')": "model.set_weights(",
        "traced(lambda x: x.view(-1, 4))": "x.reshape(",
        "traced(lambda x: x.reshape(x.size(0), -1))": "x.shape[0]",
        "traced(lambda x: x.flatten(1))": "x.reshape(x.shape[0], -1)",
        "traced(lambda x: x.transpose(1, 2))": "x.swapaxes(1, 2)",
        "traced(lambda x: x.repeat(1, 1, 2))": "np.tile(",
        "traced(lambda x: x.sum(dim=1))": "axis=1",
        "traced(lambda x: nn.softmax(x, dim=1))": "axis=1",
        "traced(lambda x: nn.max_pool2d(x[:, None], 2, 2))": "stride=2",
        "traced(torch.relu)": "nn.relu(x)",
        "traced(lambda x: torch.cat([x, x], 1))": "np.concatenate(",
        "traced(lambda x: x + hl.random.uniform(-1, 1, x.shape))": "uniform(x.shape, low=-1",
        "traced(lambda x: x + hl.random.uniform(size=x.shape))": "uniform(x.shape, low=-1",
        "traced(lambda x: x.requires_grad_(True))": "Drop it",
        "traced(lambda x: hl.grad(x[:, 0, 0], x, create_graph=True))": "takes only y and x",
        "traced(lambda x: hl.grad(x[:, 0, 0], (x, x)))": "once for each",
        "traced(lambda x: hl.laplacian(x, [x, x]))": "once for each: `hl.laplacian(",
        "traced(lambda x: torch.autograd.grad(x[:, 0, 0], x))": "Use hl.grad",
        "traced(lambda x: torch.autograd.grad(p := hl.random.uniform((4, 1)), p))": "Use hl.grad",
        "traced(lambda x: nn.ReLU()(x, training=True))": "takes no training=. Pass only the input",
        "model.apply(lambda u, p: u(x=p), x)": "as in layer(x)",
        "hl.Model([model, nn.Dense(2)], 4)": "Another model cannot be a layer",
        "model.apply(lambda u, p: model(p), x)": "lambda net, p: net(p)",
        "model.minimize(lambda u, p: u(p) ** 2, x, steps=3)": "batch_size=100 for all",
        "hl.Model(layers, 4, loss=lambda o, y: F.mse_loss(o[:, 0], y)).train_step(x, y)": "NumPy:",
        "float(Scaled().c)": "model.weights()",
        "np.asarray(Scaled().c)": "model.weights()",
        "hl.Model(Pair(), [8, 3])": "[(8,), (3,)]",
        "hl.from_torch(torch.nn.Bilinear(8, 3, 1), [8, 3])": "[(8,), (3,)]",
        "hl.from_torch(net, (torch.ones(9, 8), torch.ones(9, 3)))": "sizes, not arrays",
        "hl.from_torch(net, torch.ones(9, 4))": "x.shape[1:]",
        "hotloop.torch.Module(layers)": "Module(hl.Model(layers",
        "hotloop.torch.Module(net)": "hl.from_torch(net",
    },
    UserWarning: {
        f"{CONVOLUTION}images.shape[1:])": "images.transpose(0, 3, 1, 2)",
        "hl.Model([nn.Conv2d(3, 32)], (3, 32, 32))": "nn.Conv2d(32, 3)",
        "hl.Model([nn.BatchNorm(momentum=0.99)], 4)": "momentum=0.01",
        "hl.Model([*layers, nn.Sigmoid()], 4, loss='cross_entropy')": "[nn.Dense(3)]",
        "hl.Model([*layers, nn.Softmax()], 4, loss='binary_cross_entropy')": "'cross_entropy'",
        "hl.Model([nn.Dense(1), nn.Softmax()], 4)": "'binary_cross_entropy'",
        "hl.Model(layers, 4, loss=lambda y_true, y_pred: y_true * y_pred)": "lambda output, y",
        "optim.SGD(lambda epoch: 0.1 * 0.95**epoch)": "lambda progress",
        "model.save('model.h5')": "'model.safetensors'",
        f"{FIT}); {SWEEP})": '"seed": [0]',
        f"model.train_step(x, y); model.optimizer = optim.SGD(0.1); {SWEEP})": "model.reset()",
        f"model.train_step(x, y); model = copy.deepcopy(model); {SWEEP})": "model.reset()",
    },
}


class Net(nn.Module):
    def forward(self, x):
        return x


class Pair(nn.Module):
    def forward(self, a, b):
        return np.hstack([a, b])


class Scaled(nn.Module):
    def __init__(self):
        self.c, self.body = nn.Parameter(2.0), nn.Dense(1)

    def forward(self, x):
        return self.c * self.body(x)


def traced(function):
    return hl.Model([function], (2, 2), device="reference")


@pytest.fixture(scope="module")
def pipeline():
    return hl.train((X, Y), model="mlp:4", epochs=1, device="reference")


@pytest.fixture
def names(tmp_path, monkeypatch, pipeline):
    """What the mistakes and the hints refer to."""
    monkeypatch.chdir(tmp_path)
    layers = [nn.Dense(3)]
    model = hl.Model(layers, 4, loss="cross_entropy", device="reference")
    model.save("model.safetensors")
    return {
        **{"hl": hl, "nn": nn, "optim": optim, "losses": losses, "np": np, "torch": torch},
        **{"x": X, "y": Y, "x_val": X, "y_val": Y, "images": np.zeros((2, 8, 8, 3))},
        **{"layers": layers, "model": model, "kernel": np.ones((4, 3))},
        **{"history": hl.History(val_loss=[2.0, 1.0]), "Pair": Pair, "Scaled": Scaled},
        **{"hotloop": hotloop, "F": torch.nn.functional, "copy": copy},
        **{"net": torch.nn.Sequential(torch.nn.Linear(4, 3)), "Net": Net},
        **{"traced": traced, "Path": Path, "pipeline": pipeline, "io": io},
    }


def run_code_in(message, names, on_tensors=False):
    """Without a warning. A function or a list of layers must also work in a model."""
    for code in re.findall(r"`([^`]+)`", message):
        with warnings.catch_warnings(action="error"):
            if on_tensors and not code.startswith("lambda"):
                code = f"lambda x: (y := x[:, 0, 0] ** 2, {code}, x)[-1]"
            if not isinstance((tree := ast.parse(code)).body[-1], ast.Expr) or tree.body[1:]:
                exec(code, dict(names))
            elif code.startswith("lambda output"):
                hl.Model(names["layers"], 4, loss=eval(code, names), device="reference")
            elif code.startswith(("lambda", "[")):
                layers = result if isinstance(result := eval(code, names), list) else [result]
                model = hl.Model(layers, (2, 2) if on_tensors else 4, device="reference")
                assert len(model.predict(np.ones((5, *model.input_shape)))) == 5
            else:
                eval(code, names)


@pytest.mark.parametrize(
    ("kind", "mistake", "advice"),
    [(kind, *case) for kind, cases in MISTAKES.items() for case in cases.items()],
)
def test_a_message_says_what_to_write_and_that_works(kind, mistake, advice, names):
    with warnings.catch_warnings(action="error"), pytest.raises(kind) as caught:
        exec(mistake, dict(names))
    message = str(caught.value).partition(". See ")[0]
    assert advice in message
    run_code_in(message, names, on_tensors=mistake.startswith("traced"))


def texts_in(value):
    if isinstance(value, dict):
        return [text for each in value.values() for text in texts_in(each)]
    return [value] if isinstance(value, str) and "`" in value else []


FOR_TENSORS = {*texts_in(hints.ATTRIBUTES["Tensor"]), *texts_in(hints.IN_TRACES)}
FOR_TENSORS |= {hints.GRAD_OF_EACH, hints.IN_FUNCTIONS[r"torch\.autograd\.grad"]}


@pytest.mark.parametrize(
    "hint", sorted(set(texts_in({k: v for k, v in vars(hints).items() if k.isupper()})))
)
def test_the_code_of_every_hint_works(hint, names):
    run_code_in(hint, names, on_tensors=hint in FOR_TENSORS)


def test_no_hinted_name_exists(names):
    modules = hl, nn, nn.init, losses, optim, hl.random
    owners = {module.__name__: module for module in modules} | {
        "Model": names["model"],
        "Module": Net(),
        "Optimizer": optim.Adam(),
        "History": names["history"],
        "Pipeline": names["pipeline"],
        "Parameter": nn.Parameter([1.0]),
        "Tensor": hl.random.uniform((1,)),
    }
    for title, known in hints.ATTRIBUTES.items():
        for name, hint in known.items():
            with pytest.raises(AttributeError, match=re.escape(hint)):
                getattr(owners[title], name)


@pytest.mark.parametrize(
    "code",
    [
        "hl.Model([*layers, nn.Softmax()], 4, loss='cross_entropy')",
        "hl.Model([nn.Dense(1), nn.Sigmoid()], 4, loss='binary_cross_entropy')",
        "hl.Model([nn.Conv2d(4, (5, 1))], (22, 100, 1))",
        "hl.Model([nn.Conv2d(3, 16, stride=16)], (3, 32, 32))",
        "hl.Model([nn.Flatten()], (28, 28, 1))",
        "model.name = 'mine'",
        f"{SWEEP})",
        f"{FIT}); {SWEEP}, pretrained=True)",
        f"{FIT}); {SWEEP})".replace("'lr': [0.1]", "'seed': [0]"),
        f"{FIT}); model.reset(); {SWEEP})",
        f"{FIT}); model.set_weights(net.state_dict()); {SWEEP})",
        f"{FIT}); model.save('model.safetensors'); model = hl.load('model.safetensors'); {SWEEP})",
    ],
)
def test_what_is_meant_gets_no_warning(code, names):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        exec(code, names)
    assert not caught


@pytest.mark.parametrize("is_drawn", [True, False])
@pytest.mark.parametrize(
    "habit",
    [
        "g = hl.grad(u(p), p)[0]",
        "g = hl.grad(u(p), p)[np.int64(-1)]",
        "g, = hl.grad(u(p), p)",
        "g = hl.grad(hl.grad(u(p), p), p)[0]",
    ],
)
def test_a_gradient_is_not_taken_for_a_tuple(habit, is_drawn):
    def objective(u, given):
        exec(
            habit,
            {"hl": hl, "np": np, "u": u, "p": hl.random.uniform((8, 1)) if is_drawn else given},
        )

    model = hl.Model([nn.Dense(1), nn.Tanh()], 1, device="reference")
    with pytest.raises(hl.InputError, match=r"drop the \[0\]") as caught:
        model.minimize(objective, X[:, :1], steps=1, batch_size=8)
    assert ("[:1]" in str(caught.value)) == is_drawn  # a batch cannot be sliced


def test_a_gradients_rows_can_still_be_read():
    def rows(u):
        p = hl.random.uniform((8, 2))
        g = hl.grad(u(p), p)
        return g, g[:1], g[0, :], (2 * g)[0], g[:, 0][0]

    model = hl.Model([nn.Dense(1), nn.Tanh()], 2, device="reference")
    whole, first, row, doubled, value = model.apply(rows)
    assert np.array_equal(first, whole[:1]) and np.array_equal(row, whole[0])
    assert np.array_equal(doubled, 2 * whole[0]) and value == whole[0, 0]


@pytest.mark.parametrize(("name", "weight"), [("c", "c"), ("body", "body.weight")])
def test_a_model_names_the_weight_that_is_read_as_an_attribute(name, weight):
    model = hl.Model(Scaled(), 4, device="reference")
    with pytest.raises(AttributeError, match=re.escape(f"model.weights()['{weight}']")) as caught:
        getattr(model, name)
    run_code_in(str(caught.value), {"model": model})


def test_advice_is_given_once(names):
    with pytest.raises(TypeError) as caught:
        names["model"].fit(torch.utils.data.DataLoader(X), epochs=1)
    assert str(caught.value).count(hints.FIT) == 1


def test_a_sweep_warns_at_the_callers_line(names):
    with pytest.warns(UserWarning, match="already trained") as caught:
        exec(compile(f"{FIT}); {SWEEP})", "mine.py", "exec"), names)
    assert [each.filename for each in caught] == ["mine.py"]


def test_an_unknown_argument_gets_the_signature():
    with pytest.raises(TypeError, match=r"'colour'\. It takes \(units, \*, bias=True"):
        nn.Dense(3, colour=1)


@pytest.mark.parametrize(
    "call",
    [
        "nn.BatchNorm(1e-3)",
        "nn.GroupNorm(4, 1e-3)",
        "nn.ReLU(6)",
        "optim.LBFGS(20, 1)",
        "losses.CrossEntropy(0.1)",
    ],
)
def test_a_value_of_another_type_is_not_taken_for_pytorchs_argument(call, names):
    with pytest.raises(TypeError, match=r"too many positional arguments\. It takes \("):
        eval(call, names)


def test_a_value_that_is_no_literal_is_not_written_out():
    with pytest.raises(TypeError, match=re.escape("Write `nn.Residual(...)`")):
        nn.Residual([nn.Dense(1)], name="skip")


def test_a_list_of_rates_is_not_taken_for_parameters():
    with pytest.raises(hl.InputError, match=r"finite number, not \[0.1, 0.2\]$"):
        optim.SGD([0.1, 0.2])


def test_an_error_in_a_modules_property_is_not_hidden():
    class Misspelt(Net):
        @property
        def bias(self):
            return self.ofset

    with pytest.raises(AttributeError, match=r"no attribute 'ofset'$"):
        _ = Misspelt().bias


def test_a_type_error_in_the_users_code_stays_as_it_is(names):
    with pytest.raises(TypeError, match=r"^object of type 'int' has no len\(\)$"):
        names["model"].fit(X, Y, epochs=1, batch_size=100, callbacks=[lambda *_: len(1)])


def test_introspection_and_copies_see_no_hints(names):
    assert list(inspect.signature(nn.Dense).parameters) == ["units", "bias", "init"]
    assert list(inspect.signature(hl.Model).parameters)[:2] == ["layers", "input_shape"]
    assert not hasattr(nn, "Linear") and getattr(hl, "Sequential", None) is None
    assert "compile" not in dir(names["model"]) and "Linear" not in dir(nn)
    for each in (nn.Dense(3), optim.Adam(), names["history"]):
        assert pickle.loads(pickle.dumps(each)) == copy.deepcopy(each) == each


def test_train_with_the_arguments_of_fit():
    x = np.random.default_rng(0).normal(size=(40, 2))
    with pytest.raises(hl.InputError, match=r"hl\.train\(\(x, y\)\)"):
        hl.train(x, x[:, 0])
