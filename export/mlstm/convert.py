"""An mLSTM checkpoint as an encoder bundle."""

from collections.abc import Sequence
from pathlib import Path

from ...engines.manifest import InputSpec, Site
from ...engines.metrics import ENCODER_TOLERANCES
from ...plugins import MLSTM
from ..draft import Draft
from ..options import Options
from .cases import encoder_cases
from .checkpoints import read_checkpoint
from .graph import encoder_graph
from .reference import MLSTMEncoder

# Smallest, usual and largest of one call. `embed` takes any amount, in several calls.
_BATCH = (1, 32, 256)
_STEPS = (1, 64, 2048)


def _input_specs(encoder: MLSTMEncoder) -> list[InputSpec]:
    def spec(name: str, dtype: str, *axes: Sequence[int], default: float | None = None) -> InputSpec:
        low, usual, high = zip(*axes, strict=True)
        return InputSpec(name, dtype, low, usual, high, default)

    state = ((len(encoder.layers),) * 3, _BATCH, (encoder.hidden,) * 3)
    return [
        spec("tokens", "int32", _BATCH, _STEPS),
        spec("lengths", "int32", _BATCH),
        spec("h0", "float32", *state, default=0.0),
        spec("c0", "float32", *state, default=0.0),
    ]


def convert_checkpoint(path: Path, options: Options) -> Draft:
    options.allow_only("precision", "calibrate", source="an mLSTM checkpoint")
    checkpoint, precision = read_checkpoint(path), options.precision or "fp32"
    encoder = checkpoint.encoder
    specs, cases = _input_specs(encoder), encoder_cases(checkpoint, options.calibrate)
    sites = [Site(MLSTM.name, f"{checkpoint.family} layer {index}") for index in range(len(encoder.layers))]
    average, others = ENCODER_TOLERANCES[precision]
    tolerances = dict.fromkeys(cases[0].outputs, others) | {"h_avg": average}
    model = encoder_graph(encoder, specs, precision)
    return Draft(
        "encoder", model, specs, cases, sites, tolerances, vocabulary=checkpoint.vocabulary, precision=precision
    )
