"""The inputs on which an encoder's graph is checked."""

from collections.abc import Sequence
from itertools import islice
from pathlib import Path

import numpy as np
import torch

from ...engines.bundle import REAL_CASE, Case
from ...engines.files import Array, Arrays
from ...engines.manifest import Vocabulary
from ...engines.sequences import read_sequences
from ...engines.tokens import Tokenizer
from .checkpoints.assembly import Checkpoint

_MOST_SEQUENCES, _MOST_STEPS = 16, 256

# Human ubiquitin, hen egg-white lysozyme, and the B chain of human insulin.
_PROTEINS = (
    "MQIFVKTLTGKTITLEVEPSDTIENVKAKIQDKEGIPPDQQRLIFAGKQLEDGRTLSDYNIQKESTLHLVLRLRGG",
    "KVFGRCELAAAMKRHGLDNYRGYSLGNWVCAAKFESNFNTQATNRNTDGSTDYGILQINSRWWCNDGRTPGSRNLCNIPCSALLSSDITASVNCAKKIVSDGNGMNAW"
    "VAWRNRCKGTDVQAWIRGCRL",
    "FVNQHLCGSHLVEALYLVCGERGFFYTPKT",
)
_REVIEWS = (
    "The kettle boils fast and pours well, and after a year it still looks new.",
    "I wanted to like this film, but the plot drags and the ending makes no sense at all.",
    "Too small.",
)


def _real_tokens(vocabulary: Vocabulary, own: Path | None) -> list[bytes]:
    tokenizer = Tokenizer(vocabulary)
    if own is None:
        return [tokenizer.encode(each, REAL_CASE) for each in (_REVIEWS if vocabulary.text else _PROTEINS)]
    records = islice(read_sequences(own, text=bool(vocabulary.text)), _MOST_SEQUENCES)
    return [tokenizer.encode(record.sequence, record.place(own))[:_MOST_STEPS] for record in records]


@torch.no_grad()
def encoder_cases(checkpoint: Checkpoint, own: Path | None) -> list[Case]:
    """`own` is a file of the user's sequences, to stand for real ones."""
    rng, vocabulary = np.random.default_rng(0), checkpoint.vocabulary
    real = _real_tokens(vocabulary, own)
    # A model of text has never seen most bytes.
    letters = (
        np.frombuffer(b"".join(real), np.uint8) if vocabulary.text else sorted(set(vocabulary.letters.values()))
    )

    def case(name: str, tokens: Array, lengths: Sequence[int], state: Arrays) -> Case:
        inputs = {"tokens": tokens.astype(np.int32), "lengths": np.array(lengths, np.int32), **state}
        outputs = checkpoint.encoder(**{key: torch.from_numpy(array) for key, array in inputs.items()})
        return Case(name, inputs, {key: tensor.numpy() for key, tensor in outputs.items()})

    def seeded(name: str, lengths: Sequence[int], state: Arrays) -> Case:
        tokens = rng.choice(letters, (len(lengths), max(lengths)))
        if not state:
            tokens[:, 0] = vocabulary.start
        return case(name, tokens, lengths, state)

    ragged, lengths = seeded("ragged", [23, 1, 40, 2, 39], {}), [len(each) for each in real]
    return [
        seeded("one step", [1], {}),
        ragged,
        seeded("resumed", [12, 20, 9, 20, 11], {"h0": ragged.outputs["h_state"], "c0": ragged.outputs["c_state"]}),
        seeded("long", [200], {}),
        case(REAL_CASE, np.array([list(each.ljust(max(lengths), b"\0")) for each in real]), lengths, {}),
    ]
