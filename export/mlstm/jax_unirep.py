"""UniRep as jax-unirep 3 stores it: `embedding` and `mlstm.{layer}.{name}`, weight-normalised."""

from pathlib import Path

import numpy as np
import torch

from ...engines.errors import InputError
from ...engines.files import Array, read_npz
from ...engines.manifest import Vocabulary, format_shape
from .reference import MLSTMEncoder

FILE_NAME = "model_weights.npz"

_RESIDUES = {letter: token for token, letter in enumerate("MRHKDESTNQCUGPAVIFYWLO", start=1)}
_RESIDUES |= dict.fromkeys("XZBJ", 23)
# The start token is fed and averaged; the stop token, 25, is not fed.
VOCABULARY = Vocabulary(
    letters=_RESIDUES | {letter.lower(): token for letter, token in _RESIDUES.items()},
    start=24,
    size=26,
    terminator="*",
)


def read_jax_unirep(path: Path) -> MLSTMEncoder:
    unread = read_npz(path, f"a jax-unirep {FILE_NAME}")

    def take(key: str, *shape: int | None) -> Array:
        if key not in unread:
            raise InputError(f"{path}: has no array {key!r}; expected a jax-unirep {FILE_NAME}")
        array = unread.pop(key)
        fits = array.ndim == len(shape) and all(
            size in (None, own) for size, own in zip(shape, array.shape, strict=True)
        )
        if not fits or not array.size or array.dtype.kind != "f":
            raise InputError(
                f"{path}: expected {key!r} to be floats of shape {format_shape(shape)}, "
                f"got {array.dtype} {format_shape(array.shape)}"
            )
        if not np.isfinite(array).all():
            raise InputError(f"{path}: {key!r} holds NaN or infinity; the checkpoint is damaged")
        return array.astype(np.float32, copy=False)

    def normalised(layer: int, name: str, rows: int, columns: int) -> Array:
        w, g = take(f"mlstm.{layer}.w{name}", rows, columns), take(f"mlstm.{layer}.g{name}", columns)
        norm = np.sqrt(np.maximum(np.square(w).sum(axis=0, dtype=np.float64), 1e-12))
        scaled: Array = w * (g / norm).astype(np.float32)
        return scaled

    embedding = take("embedding", VOCABULARY.size, None)
    hidden = unread["mlstm.0.gmh"].size if "mlstm.0.gmh" in unread else len(take("mlstm.0.gmh"))
    layers = len({key.split(".")[1] for key in unread if key.startswith("mlstm.")})
    state = {"embedding.weight": embedding}
    for layer in range(layers):
        inputs = hidden if layer else embedding.shape[1]
        shapes = {
            "mx": (inputs, hidden),
            "mh": (hidden, hidden),
            "x": (inputs, 4 * hidden),
            "h": (hidden, 4 * hidden),
        }
        state |= {f"layers.{layer}.w{name}": normalised(layer, name, *shape) for name, shape in shapes.items()}
        state[f"layers.{layer}.b"] = take(f"mlstm.{layer}.b", 4 * hidden)
    if strays := [key for key in unread if key.startswith("mlstm.")]:
        raise InputError(f"{path}: {strays[0]!r} is not part of the mLSTM that jax-unirep 3 computes")

    with torch.device("meta"):
        encoder = MLSTMEncoder(VOCABULARY.size, embedding.shape[1], hidden, layers)
    encoder.load_state_dict({key: torch.from_numpy(array) for key, array in state.items()}, assign=True)
    return encoder
