"""Sequences as the tokens of a bundle's vocabulary."""

import html
import re

from .errors import InputError, require
from .manifest import Vocabulary


def _as_openai_cleans(text: str) -> str:
    return html.unescape(text).replace("\n", " ")


def _as_nvidia_cleans(text: str) -> str:
    text = re.sub("<[^>\n]*>", " ", text)
    if not text.isascii():
        require("text", "unidecode")
        from unidecode import unidecode

        text = unidecode(text)
    return re.sub(r"\s+", " ", html.unescape(text))


_CLEANERS = {"openai": _as_openai_cleans, "nvidia": _as_nvidia_cleans}


class Tokenizer:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._table = str.maketrans({letter: chr(token) for letter, token in vocabulary.letters.items()})
        self._stranger = re.compile(f"[^{re.escape(''.join(vocabulary.letters))}]")

    def encode(self, sequence: str, name: str, *, first: bool = True, last: bool = True) -> bytes:
        """The start token and then one token a letter, one byte each; or a part that is not `first` or `last`."""
        if not isinstance(sequence, str):
            raise InputError(f"{name}: expected a string, got {type(sequence).__name__}")
        vocabulary = self._vocabulary
        if vocabulary.text:
            letters = self._bytes_of(_CLEANERS[vocabulary.text](sequence), name, first, last)
        else:
            letters = sequence.removesuffix(vocabulary.terminator) if last else sequence
        if first and last and not letters.strip():
            raise InputError(f"{name} is empty; remove it")
        if stranger := self._stranger.search(letters):
            raise InputError(
                f"{name}: {stranger.group()!r} at position {stranger.start() + 1} is not in the model's "
                "alphabet; correct or remove the sequence"
            )
        return bytes([vocabulary.start] if first else []) + letters.translate(self._table).encode("latin-1")

    @staticmethod
    def _bytes_of(text: str, name: str, first: bool, last: bool) -> str:
        text = text.rstrip() if last else text
        try:
            return (" " + text.lstrip() if first else text).encode().decode("latin-1")
        except UnicodeEncodeError as error:
            raise InputError(f"{name}: it is not text that UTF-8 can hold ({error.reason})") from error
