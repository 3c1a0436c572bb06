"""A backend's results on a bundle's stored cases, held to the reference's."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from .bundle import Bundle, Case
from .detector import Detections
from .errors import InputError
from .files import Arrays
from .manifest import Manifest
from .metrics import WRONG, detection_errors, relative_error
from .model import conform
from .runtime import Runtime


@dataclass(frozen=True)
class Measurement:
    case: str
    output: str
    error: float  # infinite for a NaN, a wrong shape or a box with no counterpart
    tolerance: float

    @property
    def passed(self) -> bool:
        return self.error <= self.tolerance


@dataclass(frozen=True)
class BackendResult:
    backend: str
    measurements: tuple[Measurement, ...] = ()
    not_run: str | None = None  # the reason
    device: str | None = None  # what ran it, for a backend that has a choice

    @property
    def passed(self) -> bool:
        return bool(self.measurements) and all(each.passed for each in self.measurements)

    @property
    def status(self) -> str:
        return "not run" if self.not_run else "passed" if self.passed else "failed"

    @property
    def worst(self) -> Measurement:
        return max(self.measurements, key=lambda each: each.error / each.tolerance)

    @property
    def summary(self) -> str:
        if self.not_run:
            return f"not run on {self.backend}: {self.not_run}"
        worst, device = self.worst, f" with {self.device}" if self.device else ""
        return (
            f"{self.status} on {self.backend}{device}: error {worst.error:.1e} against a tolerance of "
            f"{worst.tolerance:.0e} at worst ({worst.output}, case {worst.case!r})"
        )


def _errors(manifest: Manifest, case: Case, actual: Arrays) -> dict[str, float]:
    if manifest.kind == "detector":
        try:
            detections = Detections.from_slots(actual)
        except InputError:  # no case has that many candidates in the reference
            return dict.fromkeys(manifest.tolerances, WRONG)
        height, width = case.inputs["image"].shape[1:3]
        threshold = float(case.inputs["score_threshold"])
        return detection_errors(
            detections, Detections(**case.outputs), (width, height), threshold, manifest.tolerances
        )
    by_row = manifest.kind == "encoder"
    return {
        name: relative_error(actual[name], expected, by_row=by_row) if name in actual else WRONG
        for name, expected in case.outputs.items()
    }


def measure(bundle: Bundle, runtime: Runtime, starting: Callable[[str], object] | None = None) -> BackendResult:
    """`starting` hears the name of each case before it runs."""
    return measure_cases(bundle.manifest, bundle.cases(), runtime, starting)


def measure_cases(
    manifest: Manifest, cases: Iterable[Case], runtime: Runtime, starting: Callable[[str], object] | None = None
) -> BackendResult:
    measurements = []
    for case in cases:
        if starting:
            starting(case.name)
        errors = _errors(manifest, case, runtime.run(conform(manifest, case.inputs)))
        measurements += [Measurement(case.name, name, errors[name], manifest.tolerances[name]) for name in errors]
    return BackendResult(runtime.backend, tuple(measurements))
