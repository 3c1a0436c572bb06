"""What the families share: the shapes of a layer, weight normalisation, and the module that they all become."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from ....engines.errors import InputError
from ....engines.files import Array, Arrays
from ....engines.manifest import Vocabulary
from ..reference import MLSTMEncoder
from .stored import Stored

Head = tuple[Array, Array]  # [classes, hidden] and [classes]


@dataclass(frozen=True)
class Checkpoint:
    family: str
    encoder: MLSTMEncoder
    vocabulary: Vocabulary


def shapes(inputs: int, hidden: int) -> dict[str, tuple[int, int]]:
    return {
        "wmx": (inputs, hidden),
        "wmh": (hidden, hidden),
        "wx": (inputs, 4 * hidden),
        "wh": (hidden, 4 * hidden),
    }


def normalised(w: Array, gains: Array) -> Array:
    """Each column of [in, out] gets the length of its gain."""
    norm = np.sqrt(np.maximum(np.square(w).sum(axis=0, dtype=np.float64), 1e-12))
    scaled: Array = w * (gains / norm).astype(np.float32)
    return scaled


def column_layer(stored: Stored, key: Callable[[str], str], inputs: int) -> Arrays:
    """As TensorFlow stores it: wx with its gains gx, and so on, and b."""
    b = stored.take(key("b"), None)
    return {"b": b} | {
        name: normalised(stored.take(key(name), *shape), stored.take(key(f"g{name[1:]}"), shape[1]))
        for name, shape in shapes(inputs, _hidden(stored, key("b"), b)).items()
    }


def row_layer(stored: Stored, key: Callable[[str], str], biases: Sequence[str], inputs: int) -> Arrays:
    """As PyTorch stores it: [out, in], plain or in the two parts of its weight norm."""
    b = stored.take(biases[0], None)
    layer = {"b": sum((stored.take(name, len(b)) for name in biases[1:]), b)}
    for name, (rows, columns) in shapes(inputs, _hidden(stored, biases[0], b)).items():
        splits = [
            (f"{key(name)}_v", f"{key(name)}_g"),
            tuple(f"{key(name).removesuffix('weight')}parametrizations.weight.original{part}" for part in (1, 0)),
        ]
        if split := next((each for each in splits if each[0] in stored.unread), None):
            layer[name] = normalised(
                stored.take(split[0], columns, rows).T, stored.take(split[1], columns, 1)[:, 0]
            )
        else:
            layer[name] = stored.take(key(name), columns, rows).T
    return layer


def _hidden(stored: Stored, key: str, b: Array) -> int:
    if len(b) % 4:
        raise InputError(f"{stored.path}: expected {key!r} to hold four gates, got {len(b)} numbers")
    return len(b) // 4


def stacked(embedding: Array, count: int, read_layer: Callable[[int, int], Arrays]) -> list[Arrays]:
    """`read_layer` takes a layer's index and the width of its input."""
    layers: list[Arrays] = []
    for index in range(max(count, 1)):
        layers.append(read_layer(index, len(layers[-1]["wmh"]) if layers else embedding.shape[1]))
    return layers


def optional_head(stored: Stored, weight: str, bias: str, shape: tuple[int, int], *, by_rows: bool) -> Head | None:
    """`shape` is classes and hidden."""
    if weight not in stored.unread:
        return None
    w = stored.take(weight, *shape) if by_rows else stored.take(weight, *shape[::-1]).T
    return w, stored.take(bias, shape[0])


def assembled(stored: Stored, embedding: Array, layers: Sequence[Arrays], head: Head | None) -> MLSTMEncoder:
    if len(widths := {len(layer["wmh"]) for layer in layers}) > 1:
        raise InputError(f"{stored.path}: its layers have the widths {sorted(widths)}, and must have one")
    state = {f"layers.{index}.{name}": each for index, layer in enumerate(layers) for name, each in layer.items()}
    state["embedding.weight"] = embedding
    if head:
        state["head.weight"], state["head.bias"] = head
    with torch.device("meta"):
        encoder = MLSTMEncoder(
            len(embedding), embedding.shape[1], widths.pop(), len(layers), len(head[1]) if head else 0
        )
    tensors = {key: torch.from_numpy(np.require(array, requirements=["C", "W"])) for key, array in state.items()}
    encoder.load_state_dict(tensors, assign=True)
    return encoder
