"""Time rivals side by side."""

import statistics
import time
from collections.abc import Callable, Mapping

# ONNX Runtime allocates during its first two calls.
_WARM_UP_CALLS = 3
_WARM_UP_SECONDS = 5.0
# Thread pools spin for a while after their work, and would take the cores from the next rival.
_SETTLE_SECONDS = 0.1


def _seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def side_by_side(rivals: Mapping[str, Callable[[], object]], rounds: int, turn: float) -> dict[str, float]:
    """The median seconds of each call. Rivals take turns of at least `turn` seconds, so they share any drift."""
    for call in rivals.values():
        spent = 0.0
        for _ in range(_WARM_UP_CALLS):
            spent += _seconds(call) if spent < _WARM_UP_SECONDS else 0
    samples: dict[str, list[float]] = {name: [] for name in rivals}
    for _ in range(rounds):
        for name, call in rivals.items():
            time.sleep(_SETTLE_SECONDS)
            end = time.perf_counter() + turn
            samples[name].append(_seconds(call))
            while time.perf_counter() < end:
                samples[name].append(_seconds(call))
    return {name: statistics.median(each) for name, each in samples.items()}


def milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:,.{2 if seconds < 0.01 else 1 if seconds < 0.1 else 0}f} ms"
