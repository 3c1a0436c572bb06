"""`check`: hold a bundle to its stored reference on each backend."""

import math
from contextlib import closing
from dataclasses import asdict, dataclass
from typing import Any

from ..engines.bundle import MODEL, Bundle, PathLike
from ..engines.errors import BackendUnavailableError
from ..engines.isolation import Progress
from ..engines.kernel_check import check_kernels
from ..engines.loader import BACKENDS, require_known
from ..engines.parity import BackendResult, measure
from ..engines.runtime import OnnxRuntime
from ..engines.serving import check_plan, fitting_plan
from .terminal import say, table


@dataclass(frozen=True)
class Report:
    results: tuple[BackendResult, ...]

    @property
    def passed(self) -> bool:
        """Some backend ran, and every one that ran passed."""
        ran = [result for result in self.results if not result.not_run]
        return bool(ran) and all(result.passed for result in ran)

    def to_dict(self) -> dict[str, Any]:
        backends = {
            result.backend: {
                "status": result.status,
                "reason": result.not_run,
                "device": result.device,
                "measurements": [
                    # JSON has no infinity.
                    asdict(each)
                    | {"error": each.error if math.isfinite(each.error) else None, "passed": each.passed}
                    for each in result.measurements
                ],
            }
            for result in self.results
        }
        return {"passed": self.passed, "backends": backends}

    def show(self) -> None:
        table(
            ("backend", "case", "output", "error", "tolerance", ""),
            (
                (
                    result.backend,
                    each.case,
                    each.output,
                    f"{each.error:.1e}",
                    f"{each.tolerance:.0e}",
                    "ok" if each.passed else "FAILED",
                )
                for result in self.results
                for each in result.measurements
            ),
        )
        for result in self.results:
            say(result.summary)


def check(path: PathLike, backend: str = "auto", *, progress: Progress | None = None) -> Report:
    """`auto` checks each backend that can serve, and reports one that cannot run here as not run.

    `kernels` checks the plugins' kernels without TensorRT. That can be slow, and `progress` hears of each case.
    """
    require_known(backend, (*BACKENDS, "kernels"))
    bundle = Bundle.open(path)
    if backend == "kernels":
        return Report((check_kernels(bundle, progress),))
    results = []
    if backend != "tensorrt":
        with closing(OnnxRuntime(bundle.read(MODEL))) as runtime:
            results.append(measure(bundle, runtime))
    if backend != "onnxruntime":
        try:
            plan, gpu = fitting_plan(bundle)
        except BackendUnavailableError as reason:
            if backend == "tensorrt":
                raise
            results.append(BackendResult("tensorrt", not_run=str(reason)))
        else:
            results.append(check_plan(bundle, plan, gpu)[1])
    return Report(tuple(results))
