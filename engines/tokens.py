"""Sequences as the tokens of a bundle's vocabulary."""

import re

from .errors import InputError
from .manifest import Vocabulary


class Tokenizer:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._start = bytes([vocabulary.start])
        self._terminator = vocabulary.terminator
        self._table = str.maketrans({letter: chr(token) for letter, token in vocabulary.letters.items()})
        self._stranger = re.compile(f"[^{re.escape(''.join(vocabulary.letters))}]")

    def encode(self, sequence: str, name: str) -> bytes:
        """The start token and then one token a letter, one byte each."""
        if not isinstance(sequence, str):
            raise InputError(f"{name}: expected a string, got {type(sequence).__name__}")
        letters = sequence.removesuffix(self._terminator)
        if not letters:
            raise InputError(f"{name} is empty; remove it")
        if stranger := self._stranger.search(letters):
            raise InputError(
                f"{name}: {stranger.group()!r} at position {stranger.start() + 1} is not in the model's "
                "alphabet; correct or remove the sequence"
            )
        return self._start + letters.translate(self._table).encode("latin-1")
