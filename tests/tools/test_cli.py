import json
import shutil
import sys

import numpy as np
import pytest
from PIL import Image

from support import data, trifuse
from trifuse.export.yolo.cases import seeded_picture
from trifuse.tools import cli


def test_nano_coco_gives_darknets_detections(tmp_path):
    source, bundle = data("darknet/nano-coco"), tmp_path / "B"
    expected = json.loads((source / "detections.json").read_text())
    exported = trifuse("export", source / "nano-coco.cfg", "--weights", source / "nano-coco.weights", "-o", bundle)
    ran = trifuse("run", bundle, *expected, "-o", tmp_path / "out.json", cwd=data("darknet/photos"))
    assert (exported.returncode, exported.stderr, ran.returncode, ran.stderr) == (0, "", 0, "")

    actual = json.loads((tmp_path / "out.json").read_text())
    assert list(actual) == list(expected)
    for photo in expected:
        for ours, darknets in zip(actual[photo], expected[photo], strict=True):
            score, xyxy = pytest.approx(darknets["score"], abs=1e-3), pytest.approx(darknets["xyxy"], abs=0.5)
            assert ours == darknets | {"score": score, "xyxy": xyxy}


@pytest.fixture
def main(monkeypatch, capfd):
    def call(*arguments):
        monkeypatch.setattr(sys, "argv", ["trifuse", *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            cli.main()
        return ended.value.code, *capfd.readouterr()

    return call


@pytest.fixture
def files(sources, bundles, tmp_path, monkeypatch):
    """A current folder in which each good file has a truncated and a wrong-kind twin."""
    shutil.copytree(sources, tmp_path, dirs_exist_ok=True)
    shutil.copytree(bundles, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    Image.fromarray(seeded_picture(64, 64, 0).numpy()).save("a.jpg")
    np.save("a.npy", np.ones((1, 8, 4, 4), np.float32))
    for good in ("small.cfg", "small.weights", "model_weights.npz", "tensors/model.onnx", "a.jpg", "a.npy"):
        content, suffix = (tmp_path / good).read_bytes(), good.rpartition(".")[2]
        (tmp_path / f"truncated.{suffix}").write_bytes(content[: len(content) * 2 // 3])
        (tmp_path / f"empty.{suffix}").touch()
        shutil.copy("a.npy" if suffix == "jpg" else "a.jpg", f"wrong.{suffix}")
    return tmp_path


@pytest.mark.parametrize("fault", ["missing", "truncated", "empty", "wrong"])
@pytest.mark.parametrize(
    "command",
    [
        "export {}.cfg --weights small.weights -o out",
        "export small.cfg --weights {}.weights -o out",
        "export {}.npz -o out",
        "export {}.onnx -o out",
        "export {}.weights -o out",
        "export torch.nn:Identity --weights {}.npz --input x=1 -o out",
        "run detector {}.jpg -o out",
        "run tensors {}.npy -o out",
        "run tensors {}.npz -o out",
        "run encoder {}.npz -o out",
        "run {}.onnx a.npy -o out",
        "check {}.npz",
        "build {}.onnx",
        "inspect {}.cfg",
    ],
)
def test_a_bad_file_is_one_message_and_exit_2_and_leaves_nothing(main, files, command, fault):
    before = set(files.rglob("*"))
    status, out, err = main(*command.format(fault).split())
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert f"{fault}." in err
    assert set(files.rglob("*")) == before


def test_names_from_files_stay_text(main, copy_of):
    path = copy_of("encoder") / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"source": "[/bold]:smile:\x1b[2J"}))
    assert "encoder from [/bold]:smile:\\x1b[2J" in main("inspect", path.parent)[1]


def test_inspect_lists_each_heads_own_alpha(main, bundles):
    sites = json.loads(main("inspect", bundles / "detector", "--json")[1])["sites"]
    assert [site["where"].split(", ")[1] for site in sites] == ["alpha 1.2", "alpha 1.05", "greedynms"]


def test_doctor_reports_a_broken_install(tmp_path):
    (tmp_path / "tensorrt_rtx.py").write_text("raise ImportError('libtensorrt_rtx.so is gone')")
    rows = {
        line.split("  ")[0].strip(): line
        for line in trifuse("doctor", env={"PYTHONPATH": str(tmp_path)}).stdout.splitlines()
    }
    assert " yes " in rows["export"]
    assert all(part in rows["build engines"] for part in (" no ", "is gone", 'pip install ".[rtx]"'))


@pytest.mark.parametrize("command", ["export a.cfg -o b", "demo"])
def test_a_missing_extra_gives_the_install_command(tmp_path, command):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['torch'] = None")
    done = trifuse(*command.split(), env={"PYTHONPATH": str(tmp_path)})
    assert done.returncode == 3
    assert 'torch not installed: run `pip install ".[export]"`' in done.stderr


def test_the_demo_needs_no_files_and_says_what_did_not_run(tmp_path):
    done = trifuse("demo", cwd=tmp_path, env={"CUDA_VISIBLE_DEVICES": ""})
    assert (done.returncode, done.stderr) == (0, "")
    rows = [line for line in done.stdout.splitlines() if " passed " in line]
    assert [row.split("  ")[0].strip() for row in rows] == ["non-local block", "mLSTM", "Grid Sensitive"]
    assert all(" MB" in row for row in rows)
    assert "Did not run here: the engines" in done.stdout
    assert not any(tmp_path.iterdir())
