"""`run` for an encoder: files of any size to one `.npz`, a block of sequences at a time."""

import json
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np

from ..engines import Embeddings, Encoder, InputError
from ..engines.files import Arrays
from ..engines.sequences import read_sequences
from .spool import NpzSpool

# A block's results, as numbers, and its text. Prefixes and duplicates are shared within a block.
_NUMBERS, _SEQUENCES, _LETTERS = 1 << 26, 1 << 16, 1 << 25


@dataclass(frozen=True)
class EmbedOptions:
    per_position: bool
    log_likelihood: bool
    skip_invalid: bool
    skipped: Callable[[str], object] | None
    progress: Callable[[float], object] | None


@dataclass
class _Tally:
    sequences: int = 0
    letters: int = 0
    skipped: int = 0


def _validate(
    model: Encoder, paths: Sequence[Path], valid: IO[str], spool: NpzSpool, options: EmbedOptions
) -> _Tally:
    """Every record, before any long work. The good ones are kept in `valid`, since a pipe reads only once."""
    tally, is_text = _Tally(), bool(model.manifest.vocabulary and model.manifest.vocabulary.text)
    for path in paths:
        for record in read_sequences(path, text=is_text):
            try:
                model.tokenizer.encode(record.sequence, record.place(path))
            except InputError as error:
                if not options.skip_invalid:
                    raise InputError(f"{error}, or use --skip-invalid") from error
                spool.add_text("skipped", reason := str(error).rpartition("; ")[0])
                tally.skipped += 1
                if options.skipped:
                    options.skipped(reason)
            else:
                spool.add_text("ids", record.id)
                valid.write(json.dumps(record.sequence) + "\n")
                tally.sequences += 1
                tally.letters += len(record.sequence)
    if not tally.sequences:
        raise InputError(f"{', '.join(map(str, paths))}: all {tally.skipped} records are invalid")
    return tally


def _blocks(sequences: Iterable[str], hidden: int, per_position: bool) -> Iterator[list[str]]:
    block: list[str] = []
    letters = 0
    for sequence in sequences:
        block.append(sequence)
        letters += len(sequence)
        numbers = hidden * (3 * len(block) + per_position * letters)
        if numbers >= _NUMBERS or len(block) >= _SEQUENCES or letters >= _LETTERS:
            yield block
            block, letters = [], 0
    if block:
        yield block


def _add(spool: NpzSpool, result: Embeddings) -> None:
    arrays: Arrays = {"h_avg": result.h_avg, "h_final": result.h_final, "c_final": result.c_final}
    if result.log_likelihood is not None:
        arrays["log_likelihood"] = result.log_likelihood
    if result.h_steps is not None:
        arrays["steps"] = np.array([len(each) for each in result.h_steps])
    for name, rows in (*arrays.items(), *(("h_steps", each) for each in result.h_steps or ())):
        spool.add_rows(name, rows)


def embed_files(
    model: Encoder, paths: Sequence[Path], file: IO[bytes], scratch: Path, options: EmbedOptions
) -> str:
    """`scratch` is a folder with room for the results."""
    model.require_outputs(per_position=options.per_position, log_likelihood=options.log_likelihood)
    with closing(NpzSpool(scratch)) as spool, tempfile.TemporaryFile("w+", encoding="ascii", dir=scratch) as valid:
        if options.skip_invalid:
            spool.add_text("skipped")
        tally = _validate(model, paths, valid, spool, options)
        valid.seek(0)
        done = share = 0.0

        def report(part: float) -> None:
            if options.progress:
                options.progress(done + part * share)

        for block in _blocks(map(json.loads, valid), model.manifest.input("h0").max[2], options.per_position):
            done, share = done + share, sum(map(len, block)) / tally.letters
            _add(
                spool,
                model.embed(
                    block,
                    per_position=options.per_position,
                    log_likelihood=options.log_likelihood,
                    progress=report,
                ),
            )
        spool.write(file)
    return f"{tally.sequences} sequences" + (f", {tally.skipped} skipped" if tally.skipped else "")
