"""Real builds on TensorRT-RTX, which needs no GPU for them."""

import os
import time

import onnx
import pytest
import torch

from trifuse.engines import BackendUnavailableError, InputError, build
from trifuse.engines.bundle import Bundle
from trifuse.engines.graphs import portable_graph
from trifuse.engines.isolation import isolated
from trifuse.export import export
from trifuse.tools import inspect


@pytest.mark.parametrize("kind", ["tensors", "encoder", "detector"])
def test_every_kind_builds(copy_of, kind):
    bundle = copy_of(kind)
    plan = build(bundle)
    assert (bundle / plan.file).stat().st_size == plan.size > 100_000
    assert [each["file"] for each in inspect(bundle)["engines"]] == [plan.file.as_posix()]


def test_a_build_replaces_only_the_engine_of_its_own_target(copy_of):
    bundle = copy_of("tensors")
    for sm in (86, 120, 86):
        build(bundle, sm=sm)
    assert sorted(each["sm"] for each in inspect(bundle)["engines"]) == [86, 120]
    assert len(list((bundle / "engines").iterdir())) == 4
    with pytest.raises(InputError, match="SM 87 needs full TensorRT"):
        build(bundle, sm=87)


def test_a_folder_named_tensorrt_is_not_taken_for_the_library(copy_of, tmp_path, monkeypatch):
    (tmp_path / "tensorrt").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    assert build(copy_of("tensors")).flavour == "tensorrt_rtx"


def test_optional_inputs_stay_inputs_of_the_engine(bundles):
    graph = onnx.load_from_string(portable_graph(Bundle.open(bundles / "detector"))).graph
    free = {each.name for each in graph.input} - {each.name for each in graph.initializer}
    assert free == {"image", "score_threshold", "iou_threshold"}


class Determinant(torch.nn.Module):
    def forward(self, x):
        return torch.det(x)


def test_an_op_that_tensorrt_lacks_is_named(tmp_path):
    export(Determinant(), tmp_path / "b", inputs={"x": "2x3x3"})
    with pytest.raises(InputError, match=r"cannot build this graph .*Det"):
        build(tmp_path / "b")
    assert not (tmp_path / "b" / "engines").exists()


def test_an_abort_or_a_hang_ends_only_the_child():
    with pytest.raises(BackendUnavailableError, match="the job crashed with status -6"):
        isolated("the job", 60, os.abort)
    with pytest.raises(BackendUnavailableError, match=r"time limit of 0\.5 s"):
        isolated("the job", 0.5, time.sleep, 60)
