"""The order of work in which sequences compute a shared prefix once.

Among sorted sequences, each shares most with the one before it. All advance together, a stretch of steps at a
time, and one joins only where it parts from its predecessor, with a copy of that one's state.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from .files import Array


@dataclass(frozen=True)
class Limits:
    batch: int
    steps: int
    row_steps: int  # of one call
    waste: int  # steps of single rows that cost as much as one more call


@dataclass(frozen=True)
class Stretch:
    start: int
    stop: int
    joining: Array
    parents: Array  # the row whose state each of `joining` takes
    batches: list[Array]


def shared_lengths(sequences: Sequence[bytes]) -> Array:
    """How much of each sequence the one before it has too."""
    shared = [0]
    for before, own in pairwise(sequences):
        both = min(len(before), len(own))
        difference = int.from_bytes(before[:both], "big") ^ int.from_bytes(own[:both], "big")
        shared.append(both - (difference.bit_length() + 7) // 8)
    return np.array(shared)


class _Events:
    """The positions at which rows join, or end."""

    def __init__(self, positions: Array) -> None:
        self._sorted = np.sort(positions)
        self._sums = np.concatenate([[0], self._sorted.cumsum()])

    def between(self, start: int, stops: Array) -> tuple[Array, Array]:
        """How many lie from `start` to before each stop, and their sum."""
        first, ends = self._sorted.searchsorted(start), self._sorted.searchsorted(stops)
        return ends - first, self._sums[ends] - self._sums[first]


def stretches(lengths: Array, shared: Array, limits: Limits) -> Iterator[Stretch]:
    """A row joins early, or is padded past its end, only while that is cheaper than another call."""
    joins, ends = _Events(shared), _Events(lengths)
    waiting, running = np.flatnonzero(lengths), np.zeros(0, np.intp)
    has_joined = np.zeros(len(lengths), bool)
    start, longest = 0, int(lengths.max())
    while start < longest:
        stops = np.arange(start + 1, min(start + limits.steps, longest) + 1)
        (joined, joined_at), (ended, ended_at) = joins.between(start, stops), ends.between(start + 1, stops)
        rows = len(running) + joined
        waste = joined_at - joined * start + ended * stops - ended_at
        fits = waste <= limits.waste * -(-rows[0] // limits.batch)
        fits &= np.minimum(rows, limits.batch) * (stops - start) <= limits.row_steps
        stop = int(stops[max(int(fits.sum()) - 1, 0)])

        is_due = shared[waiting] < stop
        joining, waiting = waiting[is_due], waiting[~is_due]
        # At the first step every row has a state of its own.
        parents = joining
        if start and len(joining):
            earlier = np.flatnonzero(has_joined)
            parents = earlier[earlier.searchsorted(joining) - 1]
        has_joined[joining] = True
        running = np.concatenate([running, joining])
        running = running[np.argsort(-lengths[running], kind="stable")]
        yield Stretch(start, stop, joining, parents, np.array_split(running, -(-len(running) // limits.batch)))
        start, running = stop, running[lengths[running] > stop]
