"""`make gpu-check`: every GPU test, sanitizer and benchmark that this machine allows, as one JSON report.

python -m trifuse.tools.gpu_check REPORT    (in the checkout)
"""

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from ..engines.errors import BackendUnavailableError, ParityError
from ..engines.files import replacing
from ..engines.gpu import require_gpu
from .terminal import say, table

Step = dict[str, Any]

# Tests and sanitizers share the first stretch. Benchmarks then have the GPU to themselves.
CHECK_SECONDS, TOTAL_SECONDS = 310, 460
# Other tests import packages that a GPU machine need not have.
GPU_TESTS = ("tests/plugins", "tests/engines/test_gpu.py")
SANITIZERS = ("memcheck", "racecheck", "synccheck")
_PACKAGES = ("torch", "triton", "cuda-bindings", "onnxruntime", "tensorrt", "tensorrt-rtx", "pycuda")
_LAST_LINES = 40


def _not_run(reason: str) -> Step:
    return {"status": "not run", "reason": reason}


def run_step(command: list[str], deadline: float) -> tuple[Step, list[str]]:
    """The step's verdict and its output. A kernel that hangs is stopped with every process of the step."""
    start, reason = time.monotonic(), None
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        child = subprocess.Popen(command, stdout=log, stderr=log, start_new_session=True)
        try:
            if child.wait(max(deadline - start, 0)):
                reason = f"exit status {child.returncode}"
        except subprocess.TimeoutExpired:
            reason = "stopped at the time limit"
        finally:
            with suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
        log.seek(0)
        lines = log.read().splitlines()
    step: Step = {"status": "failed" if reason else "passed", "seconds": round(time.monotonic() - start, 1)}
    return step | ({"reason": reason, "output": lines[-_LAST_LINES:]} if reason else {}), lines


def run_tests(paths: Sequence[str], deadline: float) -> Step:
    with tempfile.TemporaryDirectory() as scratch:
        results = Path(scratch, "results.xml")
        options = ["-m", "gpu", "-v", "--tb=short", "--show-capture=no", f"--junitxml={results}"]
        step, _ = run_step([sys.executable, "-u", "-m", "pytest", *paths, *options], deadline)
        cases = ElementTree.parse(results).iter("testcase") if results.exists() else iter(())
    step["tests"] = {f"{case.get('classname')}::{case.get('name')}": _outcome(case) for case in cases}
    if step["status"] == "passed" and not any(each["status"] == "passed" for each in step["tests"].values()):
        step |= _not_run("every test was skipped")
    return step


def _outcome(case: ElementTree.Element) -> Step:
    notes = {str(each.get("name")): each.get("value") for each in case.iter("property")}
    for tag, status in (("failure", "failed"), ("error", "failed"), ("skipped", "not run")):
        if (found := case.find(tag)) is not None:
            return {"status": status, "reason": found.get("message"), **notes}
    return {"status": "passed", **notes}


def sanitizer(tool: str, deadline: float) -> Step:
    search = os.pathsep.join([os.environ.get("PATH", ""), "/usr/local/cuda/bin"])
    if not (program := shutil.which("compute-sanitizer", path=search)):
        return _not_run("compute-sanitizer is not installed")
    # cuda-bindings asks for functions that the driver may lack, and trifuse checks every status itself.
    options = ["--tool", tool, "--error-exitcode", "1", "--report-api-errors", "no"]
    step, lines = run_step([program, *options, sys.executable, "-m", f"{__package__}.sample_ops"], deadline)
    if any("Device not supported" in line for line in lines):
        return _not_run("compute-sanitizer does not support this device")
    return step


def benchmarks(deadline: float) -> Step:
    if subprocess.run(
        [sys.executable, "-c", "import torch; assert torch.version.cuda"], capture_output=True
    ).returncode:
        return _not_run("they need a CUDA build of PyTorch")
    step, lines = run_step([sys.executable, "-m", f"{__package__}.gpu_benchmarks"], deadline)
    step["rows"] = [json.loads(line) for line in lines if line.startswith('{"workload"')]
    if wrong := [row["workload"] for row in step["rows"] if row.get("agrees") is False]:
        step |= {"status": "failed", "reason": f"our result is not the peer's on {'; '.join(wrong)}"}
    return step


def report() -> dict[str, Any]:
    start = time.monotonic()
    versions = {each.name: each.version for each in metadata.distributions() if each.name in _PACKAGES}
    try:
        gpu = str(require_gpu())
    except BackendUnavailableError as reason:
        steps = dict.fromkeys(("tests", *SANITIZERS, "benchmarks"), _not_run(str(reason)))
        return {"passed": False, "gpu": None, "versions": versions, "steps": steps}
    with ThreadPoolExecutor(1) as beside:
        tested = beside.submit(run_tests, GPU_TESTS, start + CHECK_SECONDS)
        sanitized = {tool: sanitizer(tool, start + CHECK_SECONDS) for tool in SANITIZERS}
    steps = {"tests": tested.result(), **sanitized, "benchmarks": benchmarks(start + TOTAL_SECONDS)}
    passed = steps["tests"]["status"] == "passed" and all(step["status"] != "failed" for step in steps.values())
    return {"passed": passed, "gpu": gpu, "versions": versions, "steps": steps}


def _show(steps: dict[str, Step]) -> None:
    for name, step in steps.items():
        for line in step.get("output", ()):
            say(f"{name}: {line}")
    table(("step", "", ""), ((name, step["status"], step.get("reason", "")) for name, step in steps.items()))
    if rows := [row for row in steps["benchmarks"].get("rows", ()) if row.get("agrees")]:
        table(
            ("workload", "µs", "against", "ratio", "target"),
            (
                (
                    row["workload"],
                    f"{row['microseconds']:.1f}",
                    row["peer"],
                    f"{row['ratio']:.2f}",
                    row["target_ratio"] or "",
                )
                for row in rows
            ),
        )


def main(path: Path) -> int:
    outcome = report()
    with replacing(path) as file:
        file.write(json.dumps(outcome, indent=1).encode())
    _show(outcome["steps"])
    say(f"{path}: {'passed' if outcome['passed'] else 'NOT passed'} on {outcome['gpu'] or 'no GPU'}")
    return 0 if outcome["passed"] else (ParityError if outcome["gpu"] else BackendUnavailableError).exit_status


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
