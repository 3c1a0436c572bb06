import subprocess
import sys

import numpy as np
import pytest
import torch

from support import relative_l2
from trifuse.engines import InputError, load
from trifuse.export.mlstm.jax_unirep import VOCABULARY, read_jax_unirep
from trifuse.export.yolo.cases import seeded_picture

X = np.ones((1, 8, 6, 6), np.float32)
TOKENS = {"tokens": np.int32([[24, 3], [24, 5]]), "lengths": np.int32([2, 1])}


@pytest.mark.parametrize(
    ("kind", "inputs", "message"),
    [
        ("tensors", {"x": X.astype(float)}, "expected float32 1x8x4x4 to 3x8x20x22, got float64 1x8x6x6"),
        ("tensors", {"x": X[0]}, "got float32 8x6x6"),
        ("tensors", {"x": X[..., :3]}, "got float32 1x8x6x3"),
        ("tensors", {}, "'x' is missing"),
        ("tensors", {"x": X, "y": X}, "no input 'y'"),
        ("tensors", X, "expected a dict"),
        ("encoder", TOKENS | {"lengths": np.int32([2, 0])}, "lengths: expected 2 values from 1 to 2"),
        ("encoder", TOKENS | {"lengths": np.int32([2])}, "lengths: expected 2 values"),
        ("encoder", TOKENS | {"tokens": -TOKENS["tokens"]}, "tokens: expected 0 to 25"),
        ("encoder", TOKENS | {"h0": np.zeros((2, 3, 20), np.float32)}, "h0: expected a batch of 2"),
    ],
)
def test_wrong_inputs_give_expected_and_actual(bundles, kind, inputs, message):
    with pytest.raises(InputError, match=message):
        load(bundles / kind).run(inputs)


def test_a_closed_model_says_so(bundles):
    with load(bundles / "tensors") as model:
        model.run({"x": X})
    with pytest.raises(InputError, match="closed"):
        model.run({"x": X})


def test_embed_takes_more_and_longer_sequences_than_one_call_and_keeps_their_order(bundles, sources):
    rng = np.random.default_rng(0)
    lengths = rng.permutation([2500, 1, *rng.integers(1, 60, 300)])
    sequences = ["".join(rng.choice(list("ACDEFGHIKLMNPQRSTVWYX"), length)) for length in lengths]
    tokens = torch.zeros(len(lengths), 2501, dtype=torch.int32)
    for row, sequence in zip(tokens, sequences, strict=True):
        row[: len(sequence) + 1] = torch.tensor([24, *map(VOCABULARY.letters.get, sequence)])
    with torch.no_grad():
        expected = read_jax_unirep(sources / "model_weights.npz")(tokens, torch.tensor(lengths + 1))
    for name, actual in vars(load(bundles / "encoder").embed(sequences)).items():
        assert relative_l2(actual, expected[name].numpy(), axis=1) < 1e-5


def test_embed_of_nothing(bundles):
    assert load(bundles / "encoder").embed([]).h_avg.shape == (0, 20)


@pytest.mark.parametrize(
    ("sequences", "message"),
    [
        ("MKV", "got one string"),
        (["MKV", "MK*V"], r"sequence 2: '\*' at position 3"),
        (["MKß"], "'ß' at position 3"),
        (["*"], "sequence 1 is empty"),
        ([None], "expected a string"),
    ],
)
def test_embed_refuses_by_sequence_and_position(bundles, sequences, message):
    with pytest.raises(InputError, match=message):
        load(bundles / "encoder").embed(sequences)


def test_detect_takes_a_strided_view_and_thresholds(bundles):
    model, frame = load(bundles / "detector"), seeded_picture(90, 130, 0).numpy()[:, :, ::-1]
    faint, copied = model.detect(frame, 0.1), model.detect(frame.copy(), np.float64(0.1))
    np.testing.assert_array_equal(faint.boxes, copied.boxes)
    assert 0 == len(model.detect(frame, 1)) < len(faint) < len(model.detect(frame, 0.1, 1))
    assert len(model.detect(frame[:1, :1], 1)) == 0
    with pytest.raises(InputError, match="from 0 to 1, got 25"):
        model.detect(frame, 25)
    with pytest.raises(InputError, match="got float64"):
        model.detect(frame / 255)


def test_more_candidates_than_slots_is_an_error_and_not_a_short_list(nano_coco):
    with pytest.raises(InputError, match="the graph holds 3840; raise the score threshold"):
        load(nano_coco).detect(seeded_picture(90, 130, 0).numpy(), 0)


def test_loading_checking_and_the_command_line_import_no_export_library(bundles):
    script = (
        "import sys, trifuse.tools.cli; from trifuse.engines import load; from trifuse.tools import check\n"
        "assert all(load(path) and check(path).passed for path in sys.argv[1:])\n"
        "print(sys.modules.keys() & {'torch', 'onnx', 'onnx_ir', 'onnxscript', 'triton', 'polygraphy'})"
    )
    assert subprocess.check_output([sys.executable, "-c", script, *bundles.iterdir()], text=True) == "set()\n"
