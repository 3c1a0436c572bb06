import json
import shutil

import numpy as np
import pytest

from support import replace_graph, trifuse, with_weight_changed
from trifuse.tools import check


@pytest.mark.parametrize(
    ("kind", "weight", "change"),
    [
        ("tensors", "one", lambda divisor: divisor * 1.01),
        ("tensors", "theta.bias", lambda bias: bias + 0.01),
        ("encoder", "1.wh", lambda w: np.roll(w, 20, axis=1)),
        ("encoder", "0.mx_table", lambda table: table * np.nan),
        ("detector", "1.alpha", lambda _: 1),
        ("detector", "0.anchors", lambda anchors: anchors[:, ::-1]),
    ],
    ids=["divisor", "bias", "gates-reordered", "nan", "alpha-dropped", "anchors-swapped"],
)
def test_a_planted_fault_fails(copy_of, kind, weight, change):
    bundle = copy_of(kind)
    assert check(bundle).passed
    replace_graph(bundle, with_weight_changed(bundle, weight, change))
    assert not check(bundle).passed


@pytest.mark.parametrize(("weight", "value"), [("0.alpha", 1.05), ("1.alpha", 1), ("penalty", 0)])
def test_a_trained_detectors_check_can_fail_without_a_photograph(nano_coco, tmp_path, weight, value):
    bundle = shutil.copytree(nano_coco, tmp_path / "b")
    replace_graph(bundle, with_weight_changed(bundle, weight, lambda _: value))
    assert not check(bundle, "onnxruntime").passed


def test_a_backend_that_did_not_run_is_not_reported_as_passed(bundles):
    done = trifuse("check", bundles / "encoder", "--json")
    report = json.loads(done.stdout)
    assert (done.returncode, report["passed"]) == (0, True)
    assert [each["status"] for each in report["backends"].values()] == ["passed", "not run"]
    assert trifuse("check", bundles / "encoder", "--backend", "tensorrt").returncode == 3


def test_a_failure_is_exit_1_with_valid_json(copy_of):
    bundle = copy_of("encoder")
    replace_graph(bundle, with_weight_changed(bundle, "0.wh", lambda w: w * np.nan))
    done = trifuse("check", bundle, "--json")
    assert (done.returncode, json.loads(done.stdout, parse_constant=pytest.fail)["passed"]) == (1, False)
    assert "FAILED" in trifuse("check", bundle).stdout
