"""The texts of `Model.summary` and `Model.explain`."""

import dataclasses

from hotloop._backends.memory import format_bytes
from hotloop._graph.ops import Graph
from hotloop._model.engine import Engine
from hotloop._model.network import Network
from hotloop.nn import Layer


def summary(network: Network) -> str:
    rows = [("", "Layer", "Output", "Parameters"), ("", "input", str(network.input_shape), "")]
    for index, (layer, shape) in enumerate(zip(network.layers, network.shapes, strict=True)):
        count = sum(p.size for p in network.trained if p.name.startswith(f"{index}."))
        rows.append((str(index), _layer_text(layer), str(shape), f"{count:,}" if count else ""))
    rows.append(("", "total", "", f"{network.parameter_count:,}"))
    widths = [max(len(row[column]) for row in rows) for column in range(4)]
    return "\n".join(
        "  ".join(
            f"{cell:{align}{width}}" for cell, align, width in zip(row, "><<>", widths, strict=True)
        ).rstrip()
        for row in rows
    )


def _layer_text(layer: Layer) -> str:
    arguments = []
    for field in dataclasses.fields(layer):
        value = getattr(layer, field.name)
        default = field.default
        if field.name == "stride" and default is None:
            default = vars(layer)["kernel_size"]
        if not field.kw_only and value != ():
            arguments.append(_value_text(value))
        elif value != default:
            arguments.append(f"{field.name}={_value_text(value)}")
    return f"{type(layer).__name__}({', '.join(arguments)})"


def _value_text(value: object) -> str:
    if not isinstance(value, tuple):
        return repr(value)
    if isinstance(value[0], Layer):
        return f"{len(value)} layer{'s' * (len(value) > 1)}"
    if isinstance(value[0], int):  # a height and a width
        return str(value[0] if value[0] == value[1] else value)
    return f"{len(value)} values" if len(value) > 1 else str(value[0])


def explanation(engine: Engine, graph: Graph, batch_size: int) -> str:
    backend = engine.backend
    explanation = backend.explain(graph, batch_size, engine.storage.layout)
    return "\n".join(
        [
            f"Plan: {explanation.plan}, on {backend.name} in {backend.precision}, "
            f"for a training step of {batch_size:,} rows. {explanation.reason}",
            *explanation.lines,
            f"Memory: {format_bytes(engine.state.nbytes)} of weights, gradients "
            "and optimizer state; "
            f"{format_bytes(explanation.working_bytes)} of working buffers.",
        ]
    )
