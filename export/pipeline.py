"""`export`: convert a source, write it as a bundle, and keep it only if it passes its parity check."""

from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ..engines.bundle import PathLike, require_replaceable, write_bundle
from ..engines.errors import InputError, ParityError
from ..engines.manifest import Manifest
from ..engines.parity import BackendResult, measure_cases
from ..engines.runtime import OnnxRuntime
from .graphs import serialised
from .options import Options, RangeLike, ShapeLike
from .sources import Source, convert, source_name


@dataclass(frozen=True)
class Exported:
    path: Path
    manifest: Manifest
    parity: BackendResult


def export(
    source: Source,
    output: PathLike,
    *,
    weights: PathLike | None = None,
    names: PathLike | None = None,
    calibrate: PathLike | None = None,
    example_inputs: Sequence[Any] | None = None,
    inputs: Mapping[str, ShapeLike] | None = None,
    dynamic: Mapping[str, RangeLike] | None = None,
    precision: str = "fp32",
) -> Exported:
    """Write `source` as the bundle `output`.

    `source` is an `nn.Module`, `"package.module:factory"`, an `.onnx` or `.pt2` file, a Darknet `.cfg` or an
    mLSTM checkpoint. A module needs `example_inputs`, or the shapes `inputs`, as in
    `{"x": (1, 3, 224, 224)}`. `dynamic` gives an input a smallest, usual and largest shape. `names` lists a
    detector's classes. `precision` may be `"fp16"`, or `"int8"` for a detector, calibrated on the pictures in
    `calibrate`, or for an mLSTM checkpoint, whose error is measured on the sequences in that file.
    """
    path, name = Path(output), source_name(source)
    require_replaceable(path)
    draft = convert(source, Options.of(weights, names, calibrate, example_inputs, inputs, dynamic, precision))
    model, manifest = serialised(draft.model), draft.manifest(name)
    with closing(OnnxRuntime(model)) as runtime:
        started: list[str] = []
        try:
            parity = measure_cases(manifest, draft.cases, runtime, started.append)
        except InputError as error:
            raise ParityError(
                f"{name}: the original runs on the case {started[-1]!r} and {error}; tracing may have fixed "
                "a size or a branch, so no bundle was written"
            ) from error
    if not parity.passed:
        raise ParityError(f"{name}: parity {parity.summary}; no bundle was written")
    errors: dict[str, dict[str, float]] = {}
    for each in parity.measurements:
        errors.setdefault(each.case, {})[each.output] = each.error
    return Exported(
        path, write_bundle(path, replace(manifest, errors=errors), model, draft.cases).manifest, parity
    )
