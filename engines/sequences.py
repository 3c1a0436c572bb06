"""Files of sequences: FASTA, or one sequence a line."""

import gzip
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from .errors import InputError, reading


class Record(NamedTuple):
    id: str  # a FASTA header's first word, or the line's number in a plain list
    sequence: str
    line: int

    def place(self, path: Path) -> str:
        return f"{path}, line {self.line}, record {self.id}"


def _records(path: Path, lines: Iterable[str]) -> Iterator[Record]:
    header: tuple[str, int] | None = None
    parts: list[str] = []
    is_plain_list = False
    for number, line in enumerate(map(str.strip, lines), start=1):
        if not line or line.startswith(";"):
            continue
        if line.startswith(">"):
            if is_plain_list:
                raise InputError(f"{path}, line {number}: text comes before this first header; remove it")
            if header:
                yield Record(header[0], "".join(parts), header[1])
            header, parts = (next(iter(line[1:].split()), str(number)), number), []
        elif header:
            parts.extend(line.split())
        else:
            # Spaces stay, and are refused later: "name SEQUENCE" must not be read as one sequence.
            is_plain_list = True
            yield Record(str(number), line, number)
    if header:
        yield Record(header[0], "".join(parts), header[1])


def read_sequences(path: Path, *, text: bool = False) -> Iterator[Record]:
    """For a model of `text`, each line that is not blank is a record, whatever it starts with."""
    opener, is_empty = gzip.open if path.suffix.lower() == ".gz" else open, True
    with (
        reading(path, "text in UTF-8" if text else "FASTA in UTF-8"),
        opener(path, "rt", encoding="utf-8-sig") as file,
    ):
        lines = (Record(str(number), line, number) for number, line in enumerate(file, start=1) if line.strip())
        for record in lines if text else _records(path, file):
            is_empty = False
            yield record
    if is_empty:
        raise InputError(f"{path}: holds no sequence; expected FASTA, or one sequence a line")
