"""Forward and backward through a sigmoid network, keeping all that a textbook shows."""

from dataclasses import dataclass

from hotloop import nn
from hotloop._backends.selection import open_backend
from hotloop._graph import ops
from hotloop._graph.backward import backward, prune
from hotloop._graph.builder import Builder
from hotloop._graph.expr import sigmoid
from hotloop._graph.formula import trace
from hotloop._graph.values import Source
from hotloop._inspection.network_json import SigmoidNetwork
from hotloop._model import arrays
from hotloop._model.arrays import Array
from hotloop._model.engine import Engine
from hotloop._model.network import Network, Traced
from hotloop.nn._layer import emit_layers

_STAGE = "pass"
# The loss itself is not shown. Its gradient by the last layer's sums is a - y.
_OUTPUT_GRAD = trace(lambda sums, target: (0.0, sigmoid(sums) - target, 0.0), 2)


@dataclass(frozen=True)
class PassValues:
    """An array for each layer after the input. An error is the gradient by the layer's sums."""

    activations: list[Array]
    errors: list[Array]
    weight_gradients: list[Array]  # (inputs, outputs)
    bias_gradients: list[Array]


def network_of(widths: list[int]) -> Network:
    layers = [layer for width in widths[1:] for layer in (nn.Dense(width), nn.Sigmoid())]
    return Network(layers, widths[0], "sum_of_squares")


def trace_pass(network: Network) -> Traced:
    """It has no `Advance`, so that a GPU can do all of it in one kernel."""
    builder = Builder(training=False)
    x = builder.gather(Source.INPUTS, network.input_shape)
    outputs = emit_layers(builder, network.layers, x)[1:]
    sums, activations, forward_ops = outputs[::2], outputs[1::2], list(builder.ops)
    target, grad = builder.gather(Source.TARGETS, network.output_shape), sums[-1].like()
    loss = ops.PointwiseLoss(_OUTPUT_GRAD, sums[-1], target, None, False, grad)
    gradient_ops, by_tensor = backward(forward_ops, sums[-1], grad)
    grads = {each: by_tensor[before] for before, each in zip(sums, activations, strict=True)}
    stages = {_STAGE: (*builder.ops, loss, *gradient_ops)}
    graph = prune(ops.Graph(stages, frozenset({*grads, *grads.values()})))
    return Traced(graph, tuple(activations), {_STAGE: grads})


def run_pass(given: SigmoidNetwork, device: str) -> PassValues:
    rows, inputs = given.inputs.shape
    network = network_of([inputs, *map(len, given.biases)])
    engine = Engine(network, open_backend(device, "float32", None, "auto"), 0, (), None)
    names = [parameter.name for parameter in network.trained]
    values = (each for w, b in zip(given.weights, given.biases, strict=True) for each in (w.T, b))
    engine.state.write(engine.storage.parameters, dict(zip(names, values, strict=True)))
    traced = trace_pass(network)
    compiled = engine.compiled(_STAGE, rows, lambda: traced)
    examples = arrays.examples(given.inputs, given.targets, network, engine.backend.real)
    engine.run_once(compiled, _STAGE, examples)
    errors, gradients = (traced.grads or {})[_STAGE], engine.state.gradients()
    return PassValues(
        [compiled.program.read(tensor, rows) for tensor in traced.activations],
        [compiled.program.read(errors[tensor], rows) for tensor in traced.activations],
        [gradients[name].T for name in names[::2]],
        [gradients[name] for name in names[1::2]],
    )
