"""What `make gpu-check` does around the GPU, and its benchmarks at toy sizes in the interpreter."""

import json
import os
import subprocess
import sys
import time

import pytest

from kernel_support import in_interpreter, race_on_the_cpu
from stand_in_support import on_stand_ins
from support import ROOT
from trifuse.tools import gpu_check


def soon():
    return time.monotonic() + 60


def test_with_no_gpu_the_report_says_that_nothing_ran(tmp_path):
    command = ["make", "gpu-check", f"REPORT={tmp_path}/a report.json", f"GPU_PYTHON={sys.executable}"]
    done = subprocess.run(command, cwd=ROOT, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}, capture_output=True)
    report = json.loads((tmp_path / "a report.json").read_text())
    assert done.returncode != 0
    assert (report["passed"], report["gpu"]) == (False, None)
    assert [step["status"] for step in report["steps"].values()] == ["not run"] * 5


def test_every_gpu_test_is_among_those_that_it_runs(request):
    marked = [
        path for path in (ROOT / "tests").rglob("*.py") if "mark.gpu" in path.read_text() and path != request.path
    ]
    assert marked
    assert all(any(path.is_relative_to(ROOT / each) for each in gpu_check.GPU_TESTS) for path in marked)


def test_a_step_that_hangs_is_stopped_with_its_output_kept():
    step, _ = gpu_check.run_step(["sh", "-c", "echo begun; sleep 60"], time.monotonic() + 0.5)
    assert (step["status"], step["reason"], step["output"]) == ("failed", "stopped at the time limit", ["begun"])


@pytest.mark.parametrize(
    ("bodies", "status", "outcomes"),
    [
        (["record_property('choice', 'x')", "pytest.skip('why')"], "passed", ["passed", "not run"]),
        (["pass", "assert 0"], "failed", ["passed", "failed"]),
        (["pytest.skip('why')"], "not run", ["not run"]),
    ],
    ids=["one skipped", "one failed", "all skipped"],
)
def test_each_tests_outcome_is_reported(tmp_path, bodies, status, outcomes):
    functions = (f"@pytest.mark.gpu\ndef test_{at}(record_property): {body}\n" for at, body in enumerate(bodies))
    (tmp_path / "test_some.py").write_text("import pytest\n" + "".join(functions))
    step = gpu_check.run_tests([str(tmp_path)], soon())
    assert (step["status"], [each["status"] for each in step["tests"].values()]) == (status, outcomes)


@pytest.mark.parametrize(
    ("script", "status"),
    [
        ("exit 0", "passed"),
        ("echo Invalid write; exit 1", "failed"),
        ("echo Device not supported; exit 1", "not run"),
    ],
)
def test_the_sanitizers_verdict(tmp_path, monkeypatch, script, status):
    (tmp_path / "compute-sanitizer").write_text(f"#!/bin/sh\n{script}\n")
    (tmp_path / "compute-sanitizer").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert gpu_check.sanitizer("memcheck", soon())["status"] == status


@on_stand_ins
def test_the_sanitizers_workload_launches_every_kernel():
    import re
    import runpy

    import driver

    from trifuse.plugins.lowering import PLUGINS

    runpy.run_module("trifuse.tools.sample_ops", run_name="__main__")
    launched = {re.search(r"\.entry (\w+)_\w{8}\(", text)[1] for text, *_ in driver.launches}
    assert launched == {plugin.kernel.__name__ for plugin in PLUGINS.values()}


@pytest.mark.parametrize(
    ("pair", "sizes"),
    [
        ("affinity_pair", (5, 8, "float32")),
        ("affinity_pair", (5, 8, "float16")),
        ("block_pair", (6, 8)),
        ("mlstm_pair", (70, 2, 3, "float16")),
        ("mlstm_pair", (8, 1, 3, "float32")),
    ],
    ids=str,
)
def test_both_sides_of_each_benchmark_compute_the_same(pair, sizes):
    assert in_interpreter(race_on_the_cpu, pair, sizes, 1)["agrees"]


def test_a_wrong_result_gets_no_time():
    row = in_interpreter(race_on_the_cpu, "block_pair", (6, 8), 1.01)
    assert not row["agrees"] and "ratio" not in row
