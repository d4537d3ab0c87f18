from pathlib import Path
from typing import Annotated

import typer

from hotloop._cli.common_options import DeviceOption, JsonOption
from hotloop._cli.output import print_json
from hotloop._inspection.network_json import read_network
from hotloop._inspection.one_pass import run_pass


def inspect(
    network: Annotated[
        Path,
        typer.Argument(
            metavar="NETWORK.json", help="Five flat lists: shape, weights, biases, input, output."
        ),
    ],
    device: DeviceOption = "auto",
    as_json: JsonOption = False,
) -> None:
    """Show one forward and backward pass of a sigmoid network, layer by layer."""
    result = run_pass(read_network(network), device)
    if as_json:
        print_json({name: [each.tolist() for each in some] for name, some in vars(result).items()})
        return
    for index, gradient in enumerate(result.weight_gradients):
        print("\n" * bool(index) + "Layer {}: {} -> {}".format(index + 1, *gradient.shape))
        for name, some in vars(result).items():
            print(f"{name.replace('_', ' ')}:\n{some[index]}")
