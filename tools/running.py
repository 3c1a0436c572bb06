"""`run`: files in, one file of results out."""

import json
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np

from ..engines import Detector, Encoder, InputError, Model, load
from ..engines.bundle import PathLike
from ..engines.errors import concerning, reading
from ..engines.files import Arrays, read_npz, replacing, write_npz
from .embedding import EmbedOptions, embed_files
from .pictures import find_pictures, read_picture


def _detect(model: Detector, paths: Sequence[Path], file: IO[bytes], **thresholds: float | None) -> str:
    results: dict[str, list[dict[str, Any]]] = {}
    for key, path in find_pictures(paths).items():
        picture = read_picture(path)
        with concerning(path):
            found = model.detect(picture, **thresholds)
        results[key] = [
            {
                "class_id": class_id,
                "name": model.label(class_id),
                "score": round(score, 6),
                "xyxy": [round(side, 3) for side in box],
            }
            for class_id, score, box in zip(
                found.class_ids.tolist(), found.scores.tolist(), found.boxes.tolist(), strict=True
            )
        ]
    file.write(json.dumps(results, indent=1).encode() + b"\n")
    return f"{sum(map(len, results.values()))} detections in {len(results)} pictures"


def _read_tensors(path: Path, names: Sequence[str]) -> Arrays:
    """A lone array is for the model's only input, or else for the input that its file is named after."""
    if path.suffix.lower() == ".npz":
        arrays = read_npz(path, "a .npz file")
    else:
        with reading(path, "a .npy file"), path.open("rb") as file:
            arrays = {path.stem: np.lib.format.read_array(file, allow_pickle=False)}
    return dict(zip(names, arrays.values(), strict=True)) if len(names) == len(arrays) == 1 else arrays


def _compute(model: Model, paths: Sequence[Path], file: IO[bytes]) -> str:
    inputs: Arrays = {}
    for path in paths:
        arrays = _read_tensors(path, [spec.name for spec in model.manifest.inputs])
        if twice := arrays.keys() & inputs.keys():
            raise InputError(f"{path}: gives input {twice.pop()!r} a second time; one run takes each input once")
        inputs |= arrays
    with concerning(", ".join(map(str, paths))):
        outputs = model.run(inputs)
    write_npz(file, outputs)
    return ", ".join(outputs)


def _require_harmless(output: Path, suffix: str, bundle: Path, inputs: Sequence[Path]) -> None:
    """A slip such as `-o *.jpg` must not cost a file."""
    if not output.exists():
        return
    if output.is_dir() or output.suffix.lower() != suffix:
        raise InputError(f"{output}: exists and is not a {suffix} file; choose another output")
    if any(each.exists() and output.samefile(each) for each in (*inputs, *bundle.rglob("*"))):
        raise InputError(f"{output}: is an input or a part of the bundle; choose another output")


def run(
    bundle: PathLike,
    inputs: PathLike | Sequence[PathLike],
    output: PathLike,
    *,
    backend: str = "auto",
    score_threshold: float | None = None,
    iou_threshold: float | None = None,
    per_position: bool = False,
    log_likelihood: bool = False,
    skip_invalid: bool = False,
    skipped: Callable[[str], object] | None = None,
    progress: Callable[[float], object] | None = None,
) -> str:
    """Run the bundle on files, write `output` whole or not at all, and return a line on what was done.

    For an encoder, `progress` hears the part that is done, and `skipped` the reason for each record left out.
    """
    paths = [Path(inputs)] if isinstance(inputs, str | os.PathLike) else [Path(each) for each in inputs]
    if not paths:
        raise InputError("no input file was given")
    with load(bundle, backend) as model:
        is_detector = isinstance(model, Detector)
        if not is_detector and (score_threshold, iou_threshold) != (None, None):
            raise InputError(f"{bundle}: thresholds apply only to a detector")
        if not isinstance(model, Encoder) and (per_position or log_likelihood or skip_invalid):
            raise InputError(
                f"{bundle}: --per-position, --log-likelihood and --skip-invalid apply only to an encoder"
            )
        _require_harmless(Path(output), ".json" if is_detector else ".npz", Path(bundle), paths)
        with replacing(Path(output)) as file:
            if is_detector:
                done = _detect(model, paths, file, score_threshold=score_threshold, iou_threshold=iou_threshold)
            elif isinstance(model, Encoder):
                options = EmbedOptions(per_position, log_likelihood, skip_invalid, skipped, progress)
                done = embed_files(model, paths, file, Path(output).resolve().parent, options)
            else:
                done = _compute(model, paths, file)
        return f"{output}: {done}, on {model.backend}"
