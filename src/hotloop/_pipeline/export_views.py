"""`Views` in an ONNX file. It computes all views of each row, then chooses as `predict` does."""

from collections.abc import Callable

from hotloop._exchange.onnx_file import OnnxFile
from hotloop._graph.random import shifted_places
from hotloop._model.network import Network
from hotloop._model.views import Views, moves_of


def averaged(
    file: OnnxFile, x: str, views: Views, network: Network, call: Callable[[str], str]
) -> str:
    """`call` adds the network, which takes all the views as one batch."""
    ((_, height, width),), (outputs,) = network.input_shapes, network.output_shapes
    images = []
    for down, across, flip in moves_of(views).tolist():
        rows, columns = shifted_places(height, down), shifted_places(width, across)
        view = file.node("Gather", x, file.integers(rows), axis=2)
        images.append(
            file.node("Gather", view, file.integers(columns[:: -1 if flip else 1]), axis=3)
        )
    y = call(file.node("Concat", *images, axis=0))
    y = file.node("Reshape", y, file.integers([len(images), -1, *outputs]))
    mean = file.node("ReduceMean", y, axes=[0], keepdims=0)
    if views.below is None:
        return mean
    plain = file.node("Gather", y, file.integers(0), axis=0)
    chances = plain if network.gives_probabilities else file.node("Softmax", plain)
    largest = file.node("ReduceMax", chances, axes=[1])
    return file.node("Where", file.node("Less", largest, file.constant(views.below)), mean, plain)
