from functools import partial

import pytest

from kernel_support import in_interpreter, interpret_in_bounds, on_arbitrary_bytes
from trifuse.tools.sample_ops import fused_alone, run_lowered


@pytest.fixture(scope="session", params=["interpreter", pytest.param("gpu", marks=pytest.mark.gpu)])
def kernels(request):
    """Runs a fused op as its kernels. Their outputs start as NaN."""
    if request.param == "gpu":
        from trifuse.engines.launcher import Launcher

        execute, run = Launcher(request.getfixturevalue("gpu")).run, run_lowered
    else:
        execute, run = interpret_in_bounds, partial(in_interpreter, run_lowered)

    def run_op(contract, arrays, *, static=True, after_arbitrary_bytes=False):
        each_kernel = partial(on_arbitrary_bytes, execute) if after_arbitrary_bytes else execute
        return run(*fused_alone(contract, arrays, static=static), each_kernel)

    return run_op
