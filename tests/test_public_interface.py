"""What is public must keep working, so public_interface.txt lists all of it.

A line there may be added, or gain an optional argument, and never goes.
`python tests/test_public_interface.py` prints the present list.
"""

import difflib
import functools
import importlib
import inspect
import pkgutil
import re
import typing
from pathlib import Path

import numpy as np
import pandas
import pytest
import typer

import hotloop as hl
import hotloop.sklearn
import hotloop.torch
from hotloop._cli import app

MODULES = [
    hl,
    *(
        importlib.import_module(found.name)
        for found in pkgutil.walk_packages(hl.__path__, "hotloop.")
        if "._" not in found.name
    ),
]
# Python's, pickle's and scikit-learn's business, unlike an operator.
HOOKS = re.compile(
    r"__(new|init|post_init|repr|reduce|[gs]etstate|[gs]etattr\w*|(deep)?copy|sklearn_\w+)__"
)
GIVEN = [hl.Pipeline, hl.Recording, hl.SweepResult]  # and never built by a user
LISTED_ONCE = [hl.Tensor, hl.nn.Module]  # and not again with each subclass
PACKAGE = Path(hl.__file__).parent


def is_public(name):
    return not name.startswith("_")


def public_names(module):
    return [name for name in sorted(vars(module)) if is_public(name) or name in module.__all__]


@functools.cache
def samples():
    """An object of each class whose attributes only an object shows."""
    x, y, options = np.eye(4), np.arange(4) % 2, {"epochs": 1, "device": "reference"}
    model = hl.Model([hl.nn.Dense(1)], 4, device="reference")
    result = hl.sweep(model, x, y, grid={}, folds=2, epochs=1, batch_size=4)
    with hl.capture("reference") as recording:
        pass
    frame = pandas.DataFrame(x, columns=list("abcd"))
    found = [
        *(model, result, result.ensemble, recording, hl.train((x, y), validation=0, **options)),
        hotloop.torch.Module(model),
        *(hotloop.torch.Residual(hotloop.torch.QuatNorm()), hotloop.torch.Normalize(0, 1)),
        hotloop.sklearn.MLPClassifier(device="reference").partial_fit(frame, y, classes=[0, 1]),
        hotloop.sklearn.MLPRegressor(device="reference").partial_fit(frame, y),
        hotloop.sklearn.TableClassifier(effort=1, **options).fit(frame, y),
        hotloop.sklearn.TableRegressor(effort=1, **options).fit(frame, y),
    ]
    return {type(each): each for each in found}


def signature(function):
    """Without annotations, and with the keywords that a `**` stands for."""
    parameters = []
    for each in inspect.signature(function).parameters.values():
        if typing.get_origin(each.annotation) is typing.Unpack:
            keys = typing.get_args(each.annotation)[0].__annotations__
            parameters += [inspect.Parameter(key, each.KEYWORD_ONLY, default=None) for key in keys]
        elif each.name != "self":
            parameters.append(each.replace(annotation=each.empty))
    return str(inspect.Signature(parameters))


def is_ours(function):
    """Unlike what dataclasses and scikit-learn add to a class."""
    function = inspect.unwrap(function)
    return inspect.isfunction(function) and PACKAGE in Path(function.__code__.co_filename).parents


def attributes(kind):
    names = {name for base in kind.__mro__ for name in getattr(base, "__dataclass_fields__", ())}
    if sample := samples().get(kind):
        # PyTorch keeps a module's children and buffers apart, and `training` is its own.
        inner = [*vars(sample).get("_modules", ()), *vars(sample).get("_buffers", ())]
        names |= {*vars(sample), *filter(str.isidentifier, inner)} - {"training"}
    return set(filter(is_public, names))


def class_lines(title, kind):
    own = [base for base in reversed(kind.__mro__) if base.__module__.startswith("hotloop")]
    init = next((base.__init__ for base in own[::-1] if "__init__" in vars(base)), lambda: None)
    is_given = issubclass(kind, Exception) or kind in (*GIVEN, hl.Tensor)
    yield f"class {title}" + signature(init) * (not (inspect.isabstract(kind) or is_given))
    own = [base for base in own if base is kind or base not in LISTED_ONCE]
    members = {name: value for base in own for name, value in vars(base).items()}
    exported = [value for module in MODULES for value in vars(module).values()]
    if bases := [b for b in kind.__mro__[1:-1] if b in exported or b.__module__ == "builtins"]:
        yield f"    extends {', '.join(base.__name__ for base in bases)}"
    data, methods, operators = attributes(kind), [], []
    for name, value in sorted(members.items()):
        if name.startswith("__"):
            operators += [name] * (is_ours(value) and not HOOKS.fullmatch(name))
        elif not is_public(name) or type(value).__module__.startswith("sklearn"):
            continue
        elif isinstance(value, property) and value.fset:
            data.add(f"{name} (settable)")
        elif callable(getattr(kind, name)) and name not in data:
            methods.append(f"    {name}{signature(getattr(kind, name))}")
        else:
            data.add(name)
    if data:
        yield f"    has {', '.join(sorted(data))}"
    yield from methods
    yield from (f"    {name}" for name in operators)


def module_lines(module):
    for name in public_names(module):
        title, value = f"{module.__name__}.{name}", getattr(module, name)
        if inspect.isclass(value):
            yield from class_lines(title, value)
        elif value not in MODULES:
            yield title + (signature(value) if callable(value) else "")


def command_lines():
    """Defaults come from the functions, since each release of click has its own for "none"."""
    commands = typer.main.get_command(app).commands
    for command in app.registered_commands:
        yield f"$ hotloop {command.name}"
        defaults = inspect.signature(command.callback).parameters
        for each in commands[command.name].params:
            is_option = each.param_type_name == "option"
            text = "/".join([*each.opts, *each.secondary_opts]) if is_option else each.name.upper()
            text += " VALUE" * (is_option and not each.is_flag)
            text += "..." * (each.multiple or each.nargs < 0)
            default = defaults[each.name].default
            default = str(default) if isinstance(default, Path) else default
            yield f"    {text}" + ("" if each.required else f" = {default!r}")


def variable_lines():
    source = "".join(path.read_text("utf-8") for path in PACKAGE.rglob("*.py"))
    return sorted({f"${name}" for name in re.findall(r'"(HOTLOOP_\w+)"', source)})


def interface():
    modules = (line for module in MODULES for line in module_lines(module))
    return [*modules, *command_lines(), *variable_lines()]


def test_the_interface_is_the_listed_one():
    listed = Path(__file__).with_name("public_interface.txt").read_text().splitlines()
    changes = "\n".join(difflib.unified_diff(listed, interface(), "listed", "found", lineterm=""))
    assert not changes, changes


@pytest.mark.parametrize("module", MODULES, ids=lambda module: module.__name__)
def test_a_module_exports_its_public_names(module):
    needing_extras = {"sklearn", "torch"}
    assert set(public_names(module)) - needing_extras == set(module.__all__)


@pytest.mark.parametrize("kind", GIVEN)
def test_what_is_only_given_has_no_constructor(kind):
    with pytest.raises(TypeError, match="comes from hotloop"):
        kind()


if __name__ == "__main__":
    print(*interface(), sep="\n")
