"""A loaded mLSTM encoder: sequences of any length in, embeddings out."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .errors import InputError
from .files import Array, Arrays
from .manifest import Manifest
from .model import Model
from .runtime import Runtime
from .tokens import Tokenizer

# One call keeps a hidden state for every step and row. This many numbers at most keep memory flat.
_STATES_PER_CALL = 1 << 21
# One more call costs about as much as this many multiplications by a recurrent weight.
_CALL_COST = 20_000_000


@dataclass(frozen=True)
class Embeddings:
    """[sequences, hidden] of the top layer, in input order."""

    h_avg: Array
    h_final: Array
    c_final: Array


class Encoder(Model):
    _validated_by_value = ("tokens", "lengths")

    def __init__(self, manifest: Manifest, runtime: Runtime) -> None:
        super().__init__(manifest, runtime)
        assert manifest.vocabulary is not None
        self._tokenizer = Tokenizer(manifest.vocabulary)
        self._token_count = manifest.vocabulary.size
        self._max_batch, self._max_steps = manifest.input("tokens").max
        layers, _, self._hidden = manifest.input("h0").max
        self._padding_per_call = _CALL_COST // (5 * layers * self._hidden**2)

    def embed(self, sequences: Iterable[str], names: Sequence[str] | None = None) -> Embeddings:
        """Embed each sequence. All are validated before any is run; `names` stand for them in errors."""
        if isinstance(sequences, str):
            raise InputError("expected a list of sequences, got one string; write embed([sequence])")
        tokens = [
            self._tokenizer.encode(sequence, names[index] if names else f"sequence {index + 1}")
            for index, sequence in enumerate(sequences)
        ]
        result = Embeddings(*(np.empty((len(tokens), self._hidden), np.float32) for _ in range(3)))
        longest_first = np.argsort([-len(each) for each in tokens], kind="stable")
        for start in range(0, len(tokens), self._max_batch):
            rows = longest_first[start : start + self._max_batch]
            self._embed_batch([tokens[row] for row in rows], rows, result)
        return result

    def _embed_batch(self, tokens: Sequence[bytes], rows: Array, result: Embeddings) -> None:
        """Run sequences, longest first, a stretch of steps at a time, leaving out those that have ended."""
        lengths = np.array([len(each) for each in tokens], np.int32)
        h_sum = np.zeros((len(tokens), self._hidden))
        state: Arrays = {}
        start, running = 0, len(tokens)
        while running:
            stop = self._end_of_stretch(lengths[:running], start)
            padded = b"".join(each[start:stop].ljust(stop - start, b"\0") for each in tokens[:running])
            stretch = np.frombuffer(padded, np.uint8).reshape(running, -1).astype(np.int32)
            steps = np.minimum(lengths[:running], stop) - start
            outputs = self.run({"tokens": stretch, "lengths": steps, **state})
            h_sum[:running] += outputs["h_avg"] * steps[:, None]

            going_on = int(np.count_nonzero(lengths > stop))
            result.h_final[rows[going_on:running]] = outputs["h_final"][going_on:]
            result.c_final[rows[going_on:running]] = outputs["c_final"][going_on:]
            state = {"h0": outputs["h_state"][:, :going_on], "c0": outputs["c_state"][:, :going_on]}
            start, running = stop, going_on
        result.h_avg[rows] = h_sum / lengths[:, None]

    def _end_of_stretch(self, lengths: Array, start: int) -> int:
        """Go past the end of the shortest sequences only while padding them is cheaper than another call."""
        ends = lengths[::-1]
        padding = ends * np.arange(1, len(ends) + 1) - ends.cumsum()
        worth_it = ends[padding.searchsorted(self._padding_per_call, "right") - 1]
        affordable = max(min(_STATES_PER_CALL // (len(ends) * self._hidden), self._max_steps), 1)
        return min(int(worth_it), start + affordable)

    def _validate(self, inputs: Mapping[str, Any]) -> None:
        tokens, lengths = inputs["tokens"], inputs["lengths"]
        batch, steps = tokens.shape
        if len(lengths) != batch or lengths.min() < 1 or lengths.max() > steps:
            raise InputError(f"lengths: expected {batch} values from 1 to {steps}, got {lengths}")
        if tokens.min() < 0 or tokens.max() >= self._token_count:
            raise InputError(
                f"tokens: expected 0 to {self._token_count - 1}, got {tokens.min()} to {tokens.max()}"
            )
        for name in ("h0", "c0"):
            if inputs[name].shape[1] not in (1, batch):
                raise InputError(f"{name}: expected a batch of {batch}, got {inputs[name].shape[1]}")
