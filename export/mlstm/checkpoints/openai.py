"""OpenAI's sentiment neuron: a folder of `0.npy` to `14.npy`, which reads the bytes of "\\n " + text + " "."""

from typing import Literal

import numpy as np

from ....engines.manifest import Vocabulary
from .assembly import Checkpoint, assembled, column_layer, optional_head
from .stored import Stored

_FILES = {"wx": 1, "wh": "2 to 5", "wmx": 6, "wmh": 7, "b": 8, "gx": 9, "gh": 10, "gmx": 11, "gmh": 12}
_LAST_UTF8_BYTE = 0xF4


def byte_vocabulary(text: Literal["openai", "nvidia"], size: int, feeds_stop: bool) -> Vocabulary:
    """The tokens past 256 are padding, and come first."""
    letters = {chr(byte): byte + size - 256 for byte in range(_LAST_UTF8_BYTE + 1)}
    return Vocabulary(letters, letters["\n"], size, "", letters[" "], feeds_stop, text=text)


def read(stored: Stored) -> Checkpoint | None:
    if not stored.unread.keys() >= {"0", "1"}:
        return None
    embedding, first = stored.take("0", 256, None), stored.take("2", None, None)
    stored.unread["2 to 5"] = np.hstack([first, *(stored.take(part, len(first), None) for part in "345")])
    layer = column_layer(stored, lambda name: str(_FILES[name]), embedding.shape[1])
    head = optional_head(stored, "13", "14", (256, len(first)), by_rows=False)
    vocabulary = byte_vocabulary("openai", 256, feeds_stop=True)
    return Checkpoint("OpenAI", assembled(stored, embedding, [layer], head), vocabulary)
