"""The rewrite over generated spellings. `--hypothesis-profile thorough` tries many more."""

import tempfile
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from spellings import Spelled, Spelling, spellings, write_onnx
from trifuse.engines import load
from trifuse.export import export
from trifuse.tools.samples import with_seeded_weights

sides = st.tuples(*[st.integers(4, 7)] * 3)
# One of these in the graph would mean that some tensor of pairs is still made.
OPS_ON_PAIRS = {"Clip", "Expand", "Max", "Relu", "Tile"}


def assert_fused_and_equal(spelling, exporter, batch, sides, dynamic, opset=18):
    module = with_seeded_weights(Spelled(spelling))
    shape = spelling.shape(batch, sides)
    other = spelling.shape(3, (5, 8, 6)) if dynamic else shape
    x, unseen = (torch.randn(each, generator=torch.Generator().manual_seed(0)) for each in (shape, other))
    low, high = spelling.shape(1, (4, 4, 4)), spelling.shape(3, (9, 8, 10))
    axes = [axis for axis in range(x.ndim) if dynamic and low[axis] != high[axis]]
    with tempfile.TemporaryDirectory() as name:
        folder, source = Path(name), module
        if exporter != "module":
            dynamo = exporter == "dynamo"
            source = write_onnx(module, x, folder / "m.onnx", dynamo=dynamo, dynamic_axes=axes, opset=opset)
        options = {"dynamic": {"x": (low, shape, high)}} if dynamic else {"inputs": {"x": shape}}
        (site,) = export(source, folder / "b", **options).manifest.sites
        assert (site.op, site.reason) == ("DotAffinity" if spelling.mode == "dot" else "ConcatAffinity", None)
        assert not {node.op_type for node in onnx.load(folder / "b" / "model.onnx").graph.node} & OPS_ON_PAIRS
        actual = load(folder / "b").run({"x": unseen.numpy()})["output"]
    expected = module.double()(unseen.double()).detach().numpy()
    assert actual.shape == expected.shape
    assert np.linalg.norm(actual - expected) <= 1e-5 * np.linalg.norm(expected)


@given(spellings, st.integers(1, 3), sides, st.booleans(), st.sampled_from([13, 17, 20]))
def test_files_from_the_torchscript_exporter(spelling, batch, sides, dynamic, opset):
    assert_fused_and_equal(spelling, "torchscript", batch, sides, dynamic, opset)


@settings(max_examples=settings().max_examples // 6)
@given(spellings, st.integers(1, 3), sides, st.booleans())
def test_modules(spelling, batch, sides, dynamic):
    assert_fused_and_equal(spelling, "module", batch, sides, dynamic)


@pytest.mark.parametrize(
    ("exporter", "spelling"),
    [
        ("module", Spelling(dimensions=1, pooling="max after", repeat="interleave")),
        ("module", Spelling(projection="halves", layout="bckq", divisor="queries", embedding="linear")),
        ("dynamo", Spelling(pooling="queries too", repeat="expand", divisor="numel")),
    ],
    ids=["calls-that-pytorch-traces-wrongly", "linear-layers-added-and-transposed", "lengths-by-floor-division"],
)
def test_dynamic_spellings_that_need_care(exporter, spelling):
    assert_fused_and_equal(spelling, exporter, 2, (6, 7, 4), dynamic=True)
