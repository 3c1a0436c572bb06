"""Calls in a child process with a time limit, because TensorRT can abort or hang the process it runs in."""

import os
import pickle
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from .errors import BackendUnavailableError, TrifuseError

Result = TypeVar("Result")
Progress = Callable[[str], object]

TIME_LIMIT = 3600.0

# Unlike multiprocessing, this does not run the caller's main script a second time.
_CHILD = f"import sys; sys.path[:] = sys.argv[2:]; from {__name__} import _serve; _serve(sys.argv[1])"
_PROGRESS = "trifuse progress: "
_POLL_SECONDS = 0.2
_LOG = "log"


def report(progress: str) -> None:
    """Tell the parent what the child is doing."""
    os.write(1, f"{_PROGRESS}{progress}\n".encode())


def output_so_far() -> str:
    """All that the child has printed, from Python and from C++."""
    sys.stdout.flush()
    return Path(sys.argv[1]).with_name(_LOG).read_text(errors="replace")


def isolated(
    job: str, time_limit: float, function: Callable[..., Result], *arguments: Any, progress: Progress | None = None
) -> Result:
    """`function(*arguments)` in a new interpreter. `job` describes it in errors."""
    with tempfile.TemporaryDirectory(prefix="trifuse-") as folder:
        exchange, log = Path(folder, "exchange"), Path(folder, _LOG)
        exchange.write_bytes(pickle.dumps((function, arguments)))
        with log.open("wb") as output:
            command = [sys.executable, "-c", _CHILD, str(exchange), *sys.path]
            child = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
        try:
            last_words = _follow(child, log, time.monotonic() + time_limit, progress)
        except TimeoutError:
            raise BackendUnavailableError(f"{job} was stopped at its time limit of {time_limit:g} s") from None
        finally:
            child.kill()
            child.wait()
        if child.returncode:
            raise BackendUnavailableError(f"{job} crashed with status {child.returncode}: {last_words}")
        outcome: Result | TrifuseError = pickle.loads(exchange.read_bytes())
    if isinstance(outcome, TrifuseError):
        raise outcome
    return outcome


def _follow(child: subprocess.Popen[bytes], log: Path, deadline: float, progress: Progress | None) -> str:
    """Pass on the child's reports until it ends, and give the last other line that it wrote."""
    last_words = ""
    with log.open(errors="replace") as lines:
        while child.returncode is None:
            try:
                child.wait(_POLL_SECONDS)
            except subprocess.TimeoutExpired:
                if time.monotonic() > deadline:
                    raise TimeoutError from None
            for line in filter(None, map(str.strip, lines)):
                if not line.startswith(_PROGRESS):
                    last_words = line
                elif progress:
                    progress(line.removeprefix(_PROGRESS))
    return last_words


def _serve(exchange: str) -> None:
    function, arguments = pickle.loads(Path(exchange).read_bytes())
    try:
        outcome = function(*arguments)
    except TrifuseError as error:
        outcome = error
    Path(exchange).write_bytes(pickle.dumps(outcome))
