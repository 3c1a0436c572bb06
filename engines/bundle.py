"""The bundle folder: read with its hashes verified, written whole or not at all."""

import json
import os
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from .errors import InputError, reading, writing
from .files import Arrays, read_npz, scratch_beside, sha256, write_npz
from .manifest import Manifest

MANIFEST = "manifest.json"
MODEL = "model.onnx"
REFERENCE = "reference.npz"
ENGINES = "engines"
REAL_CASE = "real sequences"

PathLike = str | os.PathLike[str]


@dataclass(frozen=True)
class Case:
    """Inputs, and what the reference made of them."""

    name: str
    inputs: Arrays = field(default_factory=dict)
    outputs: Arrays = field(default_factory=dict)


@dataclass(frozen=True)
class Bundle:
    path: Path
    manifest: Manifest

    @classmethod
    def open(cls, path: PathLike) -> "Bundle":
        folder = Path(path)
        if not (folder / MANIFEST).is_file():
            cause = f"not a bundle (a folder with a {MANIFEST})" if folder.exists() else "no such bundle"
            raise InputError(f"{folder}: {cause}; make one with `trifuse export`")
        with reading(folder / MANIFEST, "a bundle manifest"):
            return cls(folder, Manifest.from_json((folder / MANIFEST).read_bytes(), folder / MANIFEST))

    def read(self, name: str) -> bytes:
        with reading(self.path / name, "a part of the bundle"):
            data = (self.path / name).read_bytes()
        if sha256(data) != self.manifest.files.get(name):
            raise InputError(
                f"{self.path / name}: truncated or changed since export (its hash is not the manifest's); "
                "copy or export the bundle again"
            )
        return data

    def cases(self) -> list[Case]:
        self.read(REFERENCE)
        cases: dict[str, Case] = {}
        for key, array in read_npz(self.path / REFERENCE, "reference cases").items():
            name, side, tensor = key.split("/", 2)
            case = cases.setdefault(name, Case(name))
            (case.inputs if side == "inputs" else case.outputs)[tensor] = array
        return list(cases.values())


def require_replaceable(path: Path) -> None:
    """Refuse a destination that holds anything which an export cannot make again."""
    with writing(path):
        if not path.exists() or (path.is_dir() and not any(path.iterdir())):
            return
    try:
        own = {MANIFEST, ENGINES, *Bundle.open(path).manifest.files}
    except InputError as error:
        raise InputError(f"{path}: exists and is not a bundle; choose another output, or remove it") from error
    strays = [entry for entry in path.iterdir() if entry.name not in own]
    strays += [entry for entry in path.glob(f"{ENGINES}/*") if not _made_by_build(entry)]
    if strays:
        raise InputError(
            f"{path}: replacing this bundle would delete {strays[0]}, which is not part of it; "
            "move that away, or choose another output"
        )


def _made_by_build(entry: Path) -> bool:
    return entry.suffix == ".partial" or all(entry.with_suffix(end).is_file() for end in (".plan", ".json"))


def write_bundle(path: Path, manifest: Manifest, model: bytes, cases: Sequence[Case]) -> Bundle:
    """Written beside `path`, whose place it takes only once it is complete."""
    target = path.resolve()
    scratch = scratch_beside(target)
    try:
        with writing(path):
            scratch.mkdir(parents=True)
            _write_files(scratch, manifest, model, cases)
        require_replaceable(path)
        with writing(path):
            _swap_in(scratch, target)
        return Bundle.open(path)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _write_files(folder: Path, manifest: Manifest, model: bytes, cases: Sequence[Case]) -> None:
    (folder / MODEL).write_bytes(model)
    tensors = {
        f"{case.name}/{side}/{name}": array
        for case in cases
        for side, arrays in (("inputs", case.inputs), ("outputs", case.outputs))
        for name, array in arrays.items()
    }
    with (folder / REFERENCE).open("wb") as file:
        write_npz(file, tensors)
    files = {MODEL: sha256(model), REFERENCE: sha256((folder / REFERENCE).read_bytes())}
    (folder / MANIFEST).write_text(json.dumps(replace(manifest, files=files).to_dict(), indent=1) + "\n")


def _swap_in(new: Path, target: Path) -> None:
    old = scratch_beside(target)
    if target.exists():
        target.rename(old)
    try:
        new.rename(target)
    except BaseException:
        if old.exists():
            old.rename(target)
        raise
    shutil.rmtree(old, ignore_errors=True)
