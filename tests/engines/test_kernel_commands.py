"""`build --emit` and `check --backend kernels`, which need no TensorRT."""

import json
import shutil

import numpy as np
import onnx
import pytest
from torch import nn

from stand_in_support import on_stand_ins, stand_in_environment
from support import ROOT, replace_graph, trifuse, with_weight_changed
from trifuse.engines import InputError, emit
from trifuse.export import export
from trifuse.export.affinity import NonLocalBlock
from trifuse.tools import check
from trifuse.tools.samples import with_seeded_weights, write_unirep

NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}


@pytest.mark.parametrize("kind", ["tensors", "encoder"])
def test_a_released_bundle_passes_in_the_interpreter_with_no_pytorch(kind, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['torch'] = None")
    bundle, env = ROOT / "tests/engines/format-1" / kind, {"PYTHONPATH": str(tmp_path), **NO_GPU}
    done = trifuse("check", bundle, "--backend", "kernels", "--json", env=env)
    report = json.loads(done.stdout)
    assert (done.returncode, report["passed"], list(report["backends"])) == (0, True, ["kernels"])
    assert report["backends"]["kernels"]["device"] == "Triton's interpreter"


def test_two_blocks_in_a_network_pass_at_every_size(tmp_path):
    blocks = NonLocalBlock(6, sub_sample=True), nn.Conv2d(6, 8, 3), NonLocalBlock(8)
    ranges = {"input": "1x6x5x5:1x6x12x9:2x6x36x35"}
    export(with_seeded_weights(nn.Sequential(*blocks)), tmp_path / "b", dynamic=ranges)
    heard = []
    assert check(tmp_path / "b", "kernels", progress=heard.append).passed
    assert any("case 'largest'" in line for line in heard)


def test_a_wrong_weight_fails_on_the_kernels(copy_of):
    bundle = copy_of("encoder")
    replace_graph(bundle, with_weight_changed(bundle, "1.wmh", lambda w: w * 1.01))
    assert trifuse("check", bundle, "--backend", "kernels").returncode == 1


def test_kernels_that_write_nothing_fail_on_a_gpu(bundles):
    done = trifuse("check", bundles / "tensors", "--backend", "kernels", env=stand_in_environment())
    assert done.returncode == 1
    assert "failed on kernels with Stand-in" in done.stdout


def test_a_graph_with_no_kernels_is_not_reported_as_passed(bundles):
    done = trifuse("check", bundles / "detector", "--backend", "kernels")
    assert (done.returncode, done.stdout) == (2, "")
    assert "only ConcatAffinity and MLSTM have kernels" in done.stderr


@pytest.mark.parametrize("command", ["check {} --backend kernels", "build {} --emit out --sm 90"])
def test_a_missing_triton_gives_the_install_command(bundles, tmp_path, command):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['triton'] = None")
    done = trifuse(*command.format(bundles / "tensors").split(), cwd=tmp_path, env={"PYTHONPATH": str(tmp_path)})
    assert done.returncode == 3
    assert 'triton not installed: run `pip install ".[plugins]"`' in done.stderr


def test_emit_writes_a_valid_graph_and_the_ptx_of_each_node(tmp_path):
    bundle = export(write_unirep(tmp_path, hidden=70, layers=2), tmp_path / "b").path
    done = trifuse("build", bundle, "--emit", tmp_path / "out", "--sm", 87, env={"TRITON_INTERPRET": "1"})
    assert done.stdout.endswith("the lowered graph and 2 kernels\n")
    model = onnx.load(tmp_path / "out/lowered.onnx")
    onnx.checker.check_model(model)
    assert not model.functions
    launches = json.loads((tmp_path / "out/launches.json").read_text())["launches"]
    assert [each["plugin"] for each in launches] == ["MLSTMStart", "MLSTMTiled"] * 2
    assert [each["node"] for each in launches] == [node.name for node in model.graph.node if node.domain]
    assert len({each["node"] for each in launches}) == 4
    for launch in launches:
        text = (tmp_path / "out" / launch["ptx"]).read_text()
        assert ".target sm_87" in text and f".entry {launch['entry']}(" in text
    assert not (bundle / "engines").exists()


def test_emit_replaces_only_its_own_files(bundles, tmp_path):
    emit(bundles / "tensors", tmp_path, sm=90)
    (tmp_path / "mine.ptx").write_text("mine")
    assert {*emit(bundles / "encoder", tmp_path, sm=90), tmp_path / "mine.ptx"} == set(tmp_path.iterdir())
    (tmp_path / "launches.json").unlink()
    with pytest.raises(InputError, match="holds files that --emit did not write"):
        emit(bundles / "tensors", tmp_path, sm=90)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--emit out", "name one, as in --sm 90"),
        ("--emit out --sm 9", "compile for SM 75"),
        ("--emit out --sm 90 --plugins off", "leave out --plugins off"),
        ("--emit b/model.onnx --sm 90", "cannot be written"),
        ("--plugins yes", "expected auto, on or off"),
    ],
)
def test_bad_options_leave_nothing_behind(bundles, tmp_path, options, message):
    shutil.copytree(bundles / "tensors", tmp_path / "b")
    before = set(tmp_path.rglob("*"))
    done = trifuse("build", "b", *options.split(), cwd=tmp_path, env=NO_GPU)
    assert (done.returncode, set(tmp_path.rglob("*"))) == (2, before)
    assert message in done.stderr


@on_stand_ins
def test_the_launcher_loads_the_emitted_ptx_and_passes_tensorrts_arguments(bundles, tmp_path):
    import driver

    from trifuse.engines.gpu import require_gpu
    from trifuse.engines.kernel_runtime import KernelRuntime
    from trifuse.engines.launcher import Launcher
    from trifuse.tools.sample_ops import lowered

    emit(bundles / "tensors", tmp_path)
    emitted = json.loads((tmp_path / "launches.json").read_text())["launches"]
    runtime = KernelRuntime(lowered((bundles / "tensors/model.onnx").read_bytes()), Launcher(require_gpu()).run)
    runtime.run({"x": np.ones((3, 8, 10, 14), np.float32)})
    for (text, sizes, values), launch in zip(driver.launches, emitted, strict=True):
        assert text == (tmp_path / launch["ptx"]).read_text()
        assert sizes[1:] == [1, 1, launch["threads"], 1, 1, launch["shared_memory"]]
        given = dict(zip(launch["arguments"], values, strict=True))
        assert all(
            given[name] in driver.allocations for name, kind in launch["arguments"].items() if kind != "i32"
        )
    assert (sizes[0], given["queries"], given["keys"], given["channels"]) == (3 * 3, 140, 35, 4)
    assert driver.allocations[given["y"]][0] - given["y"] == 3 * 140 * 4 * 4
