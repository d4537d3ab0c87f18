"""Reads and checks a ResNet's weights, and how its images are to be prepared."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors

from hotloop import _checks as checks
from hotloop._data.wording import abridged
from hotloop._errors import FileError, InputError
from hotloop._files import PathLike, accessing, read_within
from hotloop._images.pretrained.hub import CONFIG_FILE, WEIGHTS_FILE, hub_file, repository_of
from hotloop._images.pretrained.resnet import HEAD, LAYOUTS, Layout
from hotloop._model.arrays import Array
from hotloop._model.model_file import read_header
from hotloop._model.network import Network
from hotloop._model.state import Arrays

_FILE_ENDINGS = (".safetensors", ".pt", ".pth", ".bin", ".ckpt", ".pkl")
_KNOWN = "ResNet-18, 34, 50, 101 or 152 with the names of timm or torchvision"
_PICKLE_STARTS = (b"PK\x03\x04", b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")
_FLOATS = {"F16": "<f2", "F32": "<f4", "F64": "<f8"}
_MOST_WEIGHT_BYTES, _MOST_CONFIG_BYTES = 512 << 20, 16 << 20


class Preparation(NamedTuple):
    """By default as is usual for ImageNet. The mean and the deviation are of pixels from 0 to 1."""

    size: tuple[int, ...] = (224, 224)
    crop: float = 0.875  # of the shorter side, from the centre
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)


@dataclass(frozen=True)
class Pretrained:
    name: str
    layout: Layout
    weights: Arrays
    preparation: Preparation
    frozen: tuple[str, ...] = ()  # by its user

    @property
    def outputs(self) -> int | None:
        """None if it has no head."""
        bias = self.weights.get(f"{HEAD}.bias")
        return None if bias is None else bias.size

    def weights_for(self, network: Network, with_head: bool) -> Arrays:
        def shapes(weights: Mapping[str, Any]) -> dict[str, Any]:
            kept = (name for name in weights if with_head or not name.startswith(f"{HEAD}."))
            return {name: weights[name].shape for name in kept}

        needed, held = shapes(network.weights), shapes(self.weights)
        faults = [f"it lacks {name}" for name in needed if name not in held]
        faults += [
            f"{name} has shape {shape}, not {needed[name]}" if name in needed else f"it has {name}"
            for name, shape in held.items()
            if shape != needed.get(name)
        ]
        if faults:
            raise FileError(f"{self.name} is not a plain {_KNOWN}: {abridged(faults)}")
        return {name: self.weights[name] for name in needed}


def is_local(name: Any) -> bool:
    """A bare word is a name, even if a folder or a file happens to be called so."""
    if isinstance(name, os.PathLike) or name.lower().endswith(_FILE_ENDINGS):
        return True
    return not name.isalnum() and os.path.exists(os.path.expanduser(name))  # noqa: PTH110, PTH111


def holds_weights(path: Path) -> bool:
    return path.suffix.lower() in _FILE_ENDINGS or path.is_dir() or bool(read_header(path))


def read_pretrained(name: PathLike) -> Pretrained:
    """From the hub, from a file, or from a folder such as the hub's."""
    if not isinstance(name, str | os.PathLike):
        raise InputError(f'a pretrained network has a name such as "resnet18", not {name!r:.60}')
    if is_local(name):
        with accessing(name, "read") as path:
            path = path / WEIGHTS_FILE if path.is_dir() else path
            has_config = path.name == WEIGHTS_FILE and path.with_name(CONFIG_FILE).exists()
        preparation = _preparation(name, path.with_name(CONFIG_FILE)) if has_config else None
    elif repository := repository_of(str(name)):
        name = repository
        preparation = _preparation(name, hub_file(name, CONFIG_FILE))  # before the long download
        path = hub_file(name, WEIGHTS_FILE)
    else:
        raise InputError(
            f"there is no pretrained network {name!r}: use {', '.join(LAYOUTS)}, a name on the "
            "Hugging Face hub such as timm/resnet50.tv2_in1k, or a .safetensors file"
        )
    weights = _weights(path)
    if (layout := layout_of(weights)) is None:
        raise FileError(
            f"{name} is of another architecture than {_KNOWN}: it has {abridged(sorted(weights))}"
        )
    return Pretrained(str(name), layout, weights, preparation or Preparation())


def layout_of(weights: Mapping[str, Any]) -> Layout | None:
    blocks = (
        sum(name.startswith(f"layer{stage}.") and name.endswith(".bn1.bias") for name in weights)
        for stage in (1, 2, 3, 4)
    )
    layout = Layout(tuple(blocks), "layer1.0.conv3.weight" in weights)
    return layout if layout in LAYOUTS.values() else None


def _preparation(name: PathLike, path: Path) -> Preparation:
    """From timm's config.json. Variants such as resnetblur50 differ in nothing but this."""
    try:
        config = json.loads(read_within(path, _MOST_CONFIG_BYTES, "a configuration"))
        if (kind := config.get("architecture") or config.get("model_type")) not in LAYOUTS:
            raise FileError(f"{name} is of the architecture {kind!r:.60}, and not {_KNOWN}")
        own = config["pretrained_cfg"]
        _, height, width = (checks.integer("input_size", n, high=2048) for n in own["input_size"])
        mean, std = (checks.vector(key, own[key], low=0) for key in ("mean", "std"))
        crop = checks.number("crop_pct", own["crop_pct"], 0.1, 1)
        return Preparation((height, width), crop, mean, std)
    except FileError:
        raise
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise FileError(f"{path} is not a configuration as timm writes it: {error!r}") from None


def _weights(path: Path) -> Arrays:
    contents = read_within(path, _MOST_WEIGHT_BYTES, "a ResNet")
    try:
        tensors = safetensors.deserialize(contents)
    except safetensors.SafetensorError as error:
        if contents.startswith(_PICKLE_STARTS):
            raise FileError(
                f"{path} is a pickle, which can run any code, so hotloop does not open it. If you "
                "trust it, convert it: safetensors.torch.save_file(torch.load(PATH), NEW_PATH)"
            ) from None
        raise FileError(
            f"{path} is truncated, or is no safetensors file ({error}); delete it, and download "
            "it again"
        ) from None
    used = ((name, each) for name, each in tensors if not name.endswith(".num_batches_tracked"))
    return {name: _array(path, name, tensor) for name, tensor in used}


def _array(path: Path, name: str, tensor: Mapping[str, Any]) -> Array:
    kind, data = tensor["dtype"], tensor["data"]
    if kind == "BF16":  # which NumPy lacks
        values = (np.frombuffer(data, "<u2").astype(np.uint32) << 16).view(np.float32)
    elif kind in _FLOATS:
        values = np.frombuffer(data, _FLOATS[kind]).astype(np.float32, copy=False)
    else:
        raise FileError(f"in {path}, {name} is of the type {kind}, and not of floats")
    if not np.isfinite(values).all():
        raise FileError(f"in {path}, {name} has values that are not finite")
    return values.reshape(tensor["shape"])
