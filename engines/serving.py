"""Which engine may serve: one that fits this machine and has passed `check` on its GPU."""

from contextlib import closing, suppress
from dataclasses import replace

from .bundle import Bundle
from .errors import BackendUnavailableError, InputError, ParityError, is_installed
from .flavours import import_tensorrt
from .gpu import Gpu, require_gpu
from .isolation import TIME_LIMIT, isolated
from .parity import BackendResult, measure
from .plans import Plan, plans_of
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


def check_plan(bundle: Bundle, plan: Plan, gpu: Gpu, time_limit: float = TIME_LIMIT) -> tuple[Plan, BackendResult]:
    """Hold the engine to the reference, and record the verdict for this GPU."""
    result = isolated(f"{bundle.path / plan.file}: the engine's check", time_limit, _measure, bundle, plan)
    plan = replace(plan, checks={**plan.checks, str(gpu): result.passed})
    with suppress(InputError):  # a read-only bundle is checked at every load
        plan.record(bundle)
    return plan, result


def _measure(bundle: Bundle, plan: Plan) -> BackendResult:
    with closing(TensorRtRuntime(plan.flavour, plan.read(bundle))) as runtime:
        return measure(bundle, runtime)


def checked_plan(bundle: Bundle) -> Plan:
    plan, gpu = fitting_plan(bundle)
    if str(gpu) not in plan.checks:
        plan, _ = check_plan(bundle, plan, gpu)
    if not plan.checks[str(gpu)]:
        raise ParityError(f"{bundle.path / plan.file} failed its check on {gpu}; see `trifuse check`")
    return plan
