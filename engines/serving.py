"""Which engine may serve: one that fits this machine and has passed `check` on its GPU."""

from contextlib import closing, suppress
from dataclasses import replace

from .bundle import Bundle
from .errors import BackendUnavailableError, InputError, ParityError, is_installed
from .files import Arrays
from .flavours import import_tensorrt
from .gpu import Gpu, require_gpu
from .isolation import TIME_LIMIT, isolated
from .parity import BackendResult, measure
from .plans import Plan, plans_of
from .replay import PLAIN_RUNS
from .tensorrt_runtime import TensorRtRuntime


def fitting_plan(bundle: Bundle) -> tuple[Plan, Gpu]:
    """The engine for this machine, checked or not. One built for its very architecture comes first."""
    plans = plans_of(bundle)
    if not plans:
        raise BackendUnavailableError(f"{bundle.path} has no engine; run `trifuse build`")
    gpu = require_gpu()
    for plan in sorted(plans, key=lambda plan: plan.sm is None):
        installed = is_installed(plan.flavour) and import_tensorrt(plan.flavour).__version__ == plan.version
        if installed and plan.sm in (None, gpu.sm):
            return plan, gpu
    raise BackendUnavailableError(
        f"{bundle.path} has engines for {', '.join(plan.target for plan in plans)}, and none fits "
        f"{gpu} with the TensorRT installed here; run `trifuse build`"
    )


def check_plan(bundle: Bundle, plan: Plan, gpu: Gpu) -> tuple[Plan, BackendResult]:
    """Hold the engine to the reference, and record the verdict for this GPU."""
    job = f"{bundle.path / plan.file}: the engine's check"
    result = isolated(job, TIME_LIMIT, measure_engine, bundle, plan.flavour, plan.read(bundle), gpu)
    plan = replace(plan, checks={**plan.checks, str(gpu): result.passed})
    with suppress(InputError):  # a read-only bundle is checked at every load
        plan.record(bundle)
    return plan, result


class _Replayed(TensorRtRuntime):
    def run(self, inputs: Arrays) -> Arrays:
        """The result once the shapes have repeated often enough to become a CUDA graph."""
        for _ in range(PLAIN_RUNS):
            super().run(inputs)
        return super().run(inputs)


def measure_engine(bundle: Bundle, flavour: str, plan: bytes, gpu: Gpu) -> BackendResult:
    """Each case on its first run, and as replayed. For a child process."""
    with closing(TensorRtRuntime(flavour, plan, gpu)) as runtime:
        first = measure(bundle, runtime)
    with closing(_Replayed(flavour, plan, gpu)) as runtime:
        again = [replace(each, case=f"{each.case}, repeated") for each in measure(bundle, runtime).measurements]
    return replace(first, measurements=(*first.measurements, *again))


def checked_runtime(bundle: Bundle, *, cuda_graphs: bool) -> TensorRtRuntime:
    plan, gpu = fitting_plan(bundle)
    if str(gpu) not in plan.checks:
        plan, _ = check_plan(bundle, plan, gpu)
    if not plan.checks[str(gpu)]:
        raise ParityError(f"{bundle.path / plan.file} failed its check on {gpu}; see `trifuse check`")
    return TensorRtRuntime(plan.flavour, plan.read(bundle), gpu, cuda_graphs=cuda_graphs)
