"""`export`: convert a source, write it as a bundle, and keep it only if it passes its parity check."""

from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..engines.bundle import MODEL, PathLike, require_replaceable, staging
from ..engines.errors import ParityError
from ..engines.manifest import Manifest
from ..engines.parity import BackendResult, measure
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
    example_inputs: Sequence[Any] | None = None,
    inputs: Mapping[str, ShapeLike] | None = None,
    dynamic: Mapping[str, RangeLike] | None = None,
    precision: str = "fp32",
) -> Exported:
    """Write `source` as the bundle `output`.

    `source` is an `nn.Module`, `"package.module:factory"`, an `.onnx` or `.pt2` file, a Darknet `.cfg` or an
    mLSTM checkpoint. A module needs `example_inputs`, or the shapes `inputs`, as in
    `{"x": (1, 3, 224, 224)}`. `dynamic` gives an input a smallest, usual and largest shape. `names` lists a
    detector's classes. `precision` may be `"fp16"` for a module, an `.onnx` or a `.pt2`.
    """
    path, name = Path(output), source_name(source)
    require_replaceable(path)
    draft = convert(source, Options.of(weights, names, example_inputs, inputs, dynamic, precision))
    model = serialised(draft.model)
    with staging(path, draft.manifest(name), model, draft.cases) as bundle:
        with closing(OnnxRuntime(bundle.read(MODEL))) as runtime:
            parity = measure(bundle, runtime)
        if not parity.passed:
            raise ParityError(f"{name}: parity {parity.summary}; no bundle was written")
    return Exported(path, bundle.manifest, parity)
