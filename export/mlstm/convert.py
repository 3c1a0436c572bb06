"""An mLSTM checkpoint as an encoder bundle."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from ...engines.bundle import Case
from ...engines.files import Arrays
from ...engines.manifest import InputSpec, Site, Vocabulary
from ...plugins import MLSTM
from ..draft import Draft
from ..options import Options
from .graph import encoder_graph
from .jax_unirep import VOCABULARY, read_jax_unirep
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


@torch.no_grad()
def _cases(encoder: MLSTMEncoder, vocabulary: Vocabulary) -> list[Case]:
    rng = np.random.default_rng(0)
    letters = sorted(set(vocabulary.letters.values()))

    def case(name: str, lengths: Sequence[int], state: Arrays) -> Case:
        tokens = rng.choice(letters, (len(lengths), max(lengths))).astype(np.int32)
        if not state:
            tokens[:, 0] = vocabulary.start
        inputs = {"tokens": tokens, "lengths": np.array(lengths, np.int32), **state}
        outputs = encoder(**{key: torch.from_numpy(array) for key, array in inputs.items()})
        return Case(name, inputs, {key: tensor.numpy() for key, tensor in outputs.items()})

    ragged = case("ragged", [23, 1, 40, 2, 39], {})
    state = {"h0": ragged.outputs["h_state"], "c0": ragged.outputs["c_state"]}
    return [
        case("one step", [1], {}),
        ragged,
        case("resumed", [5, 9, 1, 9, 3], state),
        case("long", [200], {}),
    ]


def convert_checkpoint(path: Path, options: Options) -> Draft:
    options.allow_only(source="an mLSTM checkpoint")
    encoder = read_jax_unirep(path)
    specs = _input_specs(encoder)
    sites = [Site(MLSTM.name, f"layer {index}") for index in range(len(encoder.layers))]
    model = encoder_graph(encoder, specs)
    return Draft("encoder", model, specs, _cases(encoder, VOCABULARY), sites, vocabulary=VOCABULARY)
