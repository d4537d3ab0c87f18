"""Finds networks that are valid, but that a user of PyTorch or Keras would mean otherwise.

Each may also be meant as it is written, so it is only a warning.
"""

from collections.abc import Iterator

from hotloop import _hints as hints
from hotloop import losses, nn
from hotloop._graph.traced import operations as op
from hotloop._graph.window import pair
from hotloop._mistakes import first_parameter
from hotloop._model.network import Network, has_channels_last

_HUGE_KERNEL = 16
_KERAS_MOMENTUM = 0.9
_TARGET_NAMES = ("y_true", "target", "targets", "label", "labels")


def pitfalls_of(network: Network) -> list[str]:
    found = *_of_layers(network), *_of_last_layer(network), *_of_functions(network)
    return list(dict.fromkeys(found))


def _of_layers(network: Network) -> Iterator[str]:
    for call in network.forward[False].calls:
        layer = network.tree.members.get(call.path)
        if isinstance(layer, nn.BatchNorm) and _KERAS_MOMENTUM <= layer.momentum < 1:
            yield (
                f"a BatchNorm with a momentum of {layer.momentum:g} keeps little but the last "
                f"batch's statistics. {hints.MOMENTUM}"
            )
        if type(layer) is not nn.Conv2d or not call.inputs:
            continue
        shape, kernel = call.inputs[0].sizes, pair("kernel_size", layer.kernel_size)
        if shape in network.input_shapes and has_channels_last(shape) and kernel[1] > 1:
            yield f"a Conv2d takes {shape} as {shape[0]} channels. {hints.CHANNELS_LAST}"
        is_plain = layer.stride == (1, 1) and layer.groups == 1
        if is_plain and layer.channels == shape[0] and min(kernel) >= _HUGE_KERNEL:
            yield (
                f"a Conv2d has {layer.channels} filters of {kernel[0]}x{kernel[1]} pixels. "
                f"{hints.KERNEL_SIZE}"
            )


def _of_last_layer(network: Network) -> Iterator[str]:
    if network.packing is not None:
        return
    (output,) = network.forward[False].outputs
    if isinstance(output.operation, op.Softmax):
        if output.shape[-1] == 1:
            yield f"a Softmax of one value is always 1. {hints.BINARY_LOGITS}"
        elif isinstance(network.classifier, losses.BinaryCrossEntropy):
            yield (
                "binary_cross_entropy takes logits, so it applies a sigmoid to the last Softmax. "
                f"{hints.CLASS_LOGITS}"
            )
    elif isinstance(network.classifier, losses.CrossEntropy) and (
        output.operation == op.Map("sigmoid")
    ):
        yield (
            "cross_entropy takes logits, so it applies a softmax to the last Sigmoid. "
            f"{hints.CLASS_LOGITS}"
        )


def _of_functions(network: Network) -> Iterator[str]:
    for each in (network.loss, *network.metrics.values()):
        first = first_parameter(each.function) if each.function and each.has_users_code else None
        if first in _TARGET_NAMES:
            yield f"{each.title} gets the output as its {first!r}. {hints.LOSS_ORDER}"
