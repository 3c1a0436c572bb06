"""Calls in a child process with a time limit, because TensorRT can abort or hang the process it runs in."""

import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from .errors import BackendUnavailableError, TrifuseError

Result = TypeVar("Result")

TIME_LIMIT = 3600.0

# Unlike multiprocessing, this does not run the caller's main script a second time.
_CHILD = f"import sys; sys.path[:] = sys.argv[2:]; from {__name__} import _serve; _serve(sys.argv[1])"


def isolated(job: str, time_limit: float, function: Callable[..., Result], *arguments: Any) -> Result:
    """`function(*arguments)` in a new interpreter. `job` describes it in errors."""
    with tempfile.TemporaryDirectory(prefix="trifuse-") as folder:
        reply = Path(folder, "reply")
        try:
            child = subprocess.run(
                [sys.executable, "-c", _CHILD, str(reply), *sys.path],
                input=pickle.dumps((function, arguments)),
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                timeout=time_limit,
            )
        except subprocess.TimeoutExpired:
            raise BackendUnavailableError(f"{job} was stopped at its time limit of {time_limit:g} s") from None
        if child.returncode:
            last_words = child.stdout.decode(errors="replace").strip().rpartition("\n")[2]
            raise BackendUnavailableError(f"{job} crashed with status {child.returncode}: {last_words}")
        outcome: Result | TrifuseError = pickle.loads(reply.read_bytes())
    if isinstance(outcome, TrifuseError):
        raise outcome
    return outcome


def _serve(reply: str) -> None:
    function, arguments = pickle.load(sys.stdin.buffer)
    try:
        outcome = function(*arguments)
    except TrifuseError as error:
        outcome = error
    Path(reply).write_bytes(pickle.dumps(outcome))
