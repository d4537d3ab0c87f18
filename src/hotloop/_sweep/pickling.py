"""Pickles that hold a network as a model's file does, so that they open without the user's code."""

import copyreg
import pickle
from io import BytesIO
from typing import IO, Any

from hotloop._model.network import Network
from hotloop._model.stored_network import describe_network, restore_network


def _reduce(network: Network) -> tuple[Any, ...]:
    return restore_network, describe_network(network)


def dump(value: object, file: IO[bytes]) -> None:
    pickler = pickle.Pickler(file, pickle.HIGHEST_PROTOCOL)
    pickler.dispatch_table = {**copyreg.dispatch_table, Network: _reduce}
    pickler.dump(value)


def dumps(value: object) -> bytes:
    dump(value, file := BytesIO())
    return file.getvalue()
