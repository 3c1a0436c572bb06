import subprocess
import sys

import numpy as np
import pytest

from trifuse.engines import InputError, load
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
