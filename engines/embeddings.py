"""What an encoder gives for a list of sequences, and what it needs to go on with them."""

from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from .files import Array


@dataclass(frozen=True)
class State:
    """Where each sequence stands. Index it to take some of them, as in `state[[0, 2]]`."""

    h: Array  # [sequences, layers, hidden]
    c: Array
    steps: Array  # [sequences]: the tokens fed so far
    h_sum: Array  # [sequences, hidden]: over those steps, of the top layer
    log_likelihood: Array  # [sequences]: of those tokens
    log_probs: Array  # [sequences, classes]: of the token to come

    @classmethod
    def zeros(cls, sequences: int, layers: int, hidden: int, classes: int) -> "State":
        h, c = np.zeros((2, sequences, layers, hidden), np.float32)
        steps, log_probs = np.zeros(sequences, np.int64), np.zeros((sequences, classes), np.float32)
        return cls(h, c, steps, np.zeros((sequences, hidden)), np.zeros(sequences), log_probs)

    def _arrays(self) -> list[Array]:
        return [getattr(self, each.name) for each in fields(self)]

    def __len__(self) -> int:
        return len(self.steps)

    def __getitem__(self, rows: Any) -> "State":
        rows = np.atleast_1d(np.arange(len(self))[rows])  # so the result is a copy, and of a list of sequences
        return State(*(array[rows] for array in self._arrays()))

    def __setitem__(self, rows: Any, other: "State") -> None:
        for array, new in zip(self._arrays(), other._arrays(), strict=True):
            array[rows] = new


@dataclass(frozen=True)
class Embeddings:
    """Of the top layer, in input order. The last three are there on request."""

    h_avg: Array  # [sequences, hidden]
    h_final: Array
    c_final: Array
    h_steps: list[Array] | None = None  # for each sequence, [tokens fed, hidden]
    log_likelihood: Array | None = None  # [sequences]
    state: State | None = None
