"""A Darknet `.weights` file: a header, then every layer's numbers in the cfg's order."""

import struct
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from ...engines.errors import InputError, reading
from .layers import Convolutional, Shortcut


def stored_tensors(network: nn.Module) -> Iterator[Tensor]:
    """The network's own tensors, in the order of the file."""
    plain = ("conv.bias", "conv.weight")
    normalised = ("norm.bias", "norm.weight", "norm.running_mean", "norm.running_var", "conv.weight")
    for layer in network.modules():
        if isinstance(layer, Convolutional):
            state = layer.state_dict()
            for name in plain if layer.norm is None else normalised:
                yield state[name]
        elif isinstance(layer, Shortcut):
            yield from layer.state_dict().values()


def load_weights(network: nn.Module, path: Path) -> None:
    count = sum(tensor.numel() for tensor in stored_tensors(network))
    with reading(path, "Darknet weights"), path.open("rb") as file:
        major, minor = struct.unpack("<2i", file.read(8).ljust(8))
        header = 20 if major * 10 + minor >= 2 else 16
        size, needed = path.stat().st_size, header + 4 * count
        # Darknet takes any length, but a wrong one nearly always means the wrong cfg.
        if size != needed:
            raise InputError(
                f"{path}: holds {size:,} bytes, and the cfg needs {needed:,}; "
                "the file is incomplete, or belongs to another cfg"
            )
        file.seek(header)
        numbers = np.fromfile(file, "<f4")
    if not np.isfinite(numbers).all():
        raise InputError(f"{path}: holds NaN or infinity; it is damaged, or its training diverged")
    network.to_empty(device="cpu")
    tensors = list(stored_tensors(network))
    for tensor, values in zip(
        tensors, torch.from_numpy(numbers).split([each.numel() for each in tensors]), strict=True
    ):
        tensor.copy_(values.view_as(tensor))
