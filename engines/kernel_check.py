"""`check --backend kernels`: the lowered graph against the reference, on the GPU or in the interpreter."""

from contextlib import closing
from dataclasses import replace

from .bundle import Bundle
from .gpu import Gpu, current_gpu
from .graphs import lowered_graph, require_kernels
from .isolation import TIME_LIMIT, Progress, isolated, report
from .parity import BackendResult, measure


def check_kernels(bundle: Bundle, progress: Progress | None = None) -> BackendResult:
    require_kernels(bundle)
    job = f"{bundle.path}: the kernels' check"
    return isolated(job, TIME_LIMIT, _measure, bundle, current_gpu(), progress=progress)


def _measure(bundle: Bundle, gpu: Gpu | None) -> BackendResult:
    with lowered_graph(bundle, interpreted=gpu is None) as model:
        from ..plugins.interpreter import interpret
        from .kernel_runtime import KernelRuntime
        from .launcher import Launcher

        device = str(gpu or "Triton's interpreter")
        with closing(KernelRuntime(model, Launcher(gpu).run if gpu else interpret)) as runtime:
            result = measure(bundle, runtime, lambda case: report(f"{device}: case {case!r}"))
    return replace(result, device=device)
