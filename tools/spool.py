"""An `.npz` whose arrays grow on disk, since an archive takes them only one after another."""

import json
import shutil
import tempfile
import zipfile
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import IO, Any

import numpy as np

from ..engines.files import Array

_NARROWEST = np.dtype("U1")
_CHUNK = 1 << 20


@dataclass
class _Column:
    file: IO[bytes]  # has no name, so nothing is left of it however the process ends
    dtype: np.dtype[Any]
    row: tuple[int, ...]
    count: int = 0


class NpzSpool:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._columns: dict[str, _Column] = {}

    def _column(self, name: str, dtype: np.dtype[Any], row: tuple[int, ...]) -> _Column:
        if name not in self._columns:
            self._columns[name] = _Column(tempfile.TemporaryFile(dir=self._folder), dtype, row)  # noqa: SIM115
        return self._columns[name]

    def add_rows(self, name: str, rows: Array) -> None:
        column = self._column(name, rows.dtype, rows.shape[1:])
        column.file.write(np.ascontiguousarray(rows).data)
        column.count += len(rows)

    def add_text(self, name: str, *texts: str) -> None:
        """Kept as lines, since the array is as wide as the longest."""
        column = self._column(name, _NARROWEST, ())
        for text in texts:
            column.file.write(json.dumps(text).encode() + b"\n")
            column.count += 1
            if len(text) > column.dtype.itemsize // _NARROWEST.itemsize:
                column.dtype = np.dtype((str, len(text)))

    def write(self, file: IO[bytes]) -> None:
        with zipfile.ZipFile(file, "w") as archive:
            for name, column in self._columns.items():
                column.file.seek(0)
                with column.file, archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    header = {
                        "descr": column.dtype.str,
                        "fortran_order": False,
                        "shape": (column.count, *column.row),
                    }
                    np.lib.format.write_array_header_1_0(member, header)
                    if column.dtype.kind != "U":
                        shutil.copyfileobj(column.file, member, _CHUNK)
                        continue
                    while lines := list(islice(column.file, max(_CHUNK // column.dtype.itemsize, 1))):
                        member.write(np.array([json.loads(line) for line in lines], column.dtype).tobytes())

    def close(self) -> None:
        for column in self._columns.values():
            column.file.close()
