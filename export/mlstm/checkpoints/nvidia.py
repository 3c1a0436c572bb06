"""NVIDIA's sentiment-discovery: a language model, or the one inside a classifier. Its closing space is not fed."""

import re

import numpy as np

from ....engines.errors import InputError
from ....engines.files import Arrays
from .assembly import Checkpoint, assembled, optional_head, row_layer, stacked
from .openai import byte_vocabulary
from .stored import Stored

_NAMES = {"wx": "w_ih", "wh": "w_hh", "wmx": "w_mih", "wmh": "w_mhh"}


def _reordered(layer: Arrays) -> Arrays:
    """Its gates are ordered i, f, u, o."""
    for name in ("wx", "wh", "b"):
        i, f, u, o = np.split(layer[name], 4, axis=-1)
        layer[name] = np.concatenate([i, f, o, u], axis=-1)
    return layer


def read(stored: Stored) -> Checkpoint | None:
    root = stored.prefix_of("rnn.rnns.0.b_ih")
    if root is None or not stored.count(r".*\.(w_mhh)"):
        return None
    embedding, rnns = stored.take(f"{root}encoder.weight", None, None), f"{root}rnn.rnns."
    if len(embedding) not in (256, 257):
        raise InputError(f"{stored.path}: has {len(embedding)} tokens; only its models of bytes are read")

    def read_layer(index: int, inputs: int) -> Arrays:
        biases = [f"{rnns}{index}.{name}" for name in ("b_ih", "b_hh")]
        return _reordered(row_layer(stored, lambda name: f"{rnns}{index}.{_NAMES[name]}", biases, inputs))

    layers = stacked(embedding, stored.count(re.escape(rnns) + r"(\d+)\."), read_layer)
    stored.require_all_read(rnns)
    decoder = re.sub(r"\bencoder\.$", "", root) + "decoder"
    shape = len(embedding), len(layers[-1]["wmh"])
    head = optional_head(stored, f"{decoder}.weight", f"{decoder}.bias", shape, by_rows=True)
    vocabulary = byte_vocabulary("nvidia", len(embedding), feeds_stop=False)
    return Checkpoint("NVIDIA", assembled(stored, embedding, layers, head), vocabulary)
