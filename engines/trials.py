"""What `build` measures of engines that have passed their check. Each trial is for a child process."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from functools import partial

import numpy as np

from .bundle import Bundle
from .files import Arrays
from .gpu import Gpu
from .model import conform
from .plans import Engine
from .tensorrt_runtime import TensorRtRuntime
from .timing import side_by_side

SHAPE_CHANGES = 1000


def _stored_inputs(bundle: Bundle) -> list[Arrays]:
    return [conform(bundle.manifest, case.inputs) for case in bundle.cases()]


def _workload(bundle: Bundle) -> list[Arrays]:
    inputs = _stored_inputs(bundle)
    if bundle.manifest.kind == "encoder":  # its cases are a few sequences each, and a library comes in batches
        batch, steps = bundle.manifest.input("tokens").opt
        full = {
            "tokens": np.resize(inputs[-1]["tokens"], (batch, steps)),
            "lengths": np.full(batch, steps, np.int32),
        }
        inputs.append(conform(bundle.manifest, full))
    return inputs


def seconds_of(bundle: Bundle, engines: Mapping[str, Engine], gpu: Gpu) -> dict[str, float]:
    """The time that each engine takes for one pass over the workload, as `run` sees it."""
    seconds = dict.fromkeys(engines, 0.0)
    with ExitStack() as stack:
        runtimes = {
            name: stack.enter_context(closing(TensorRtRuntime(engine.flavour, engine.plan, gpu)))
            for name, engine in engines.items()
        }
        for inputs in _workload(bundle):
            rivals = {name: partial(runtime.run, inputs) for name, runtime in runtimes.items()}
            for name, median in side_by_side(rivals, rounds=3, turn=0.05).items():
                seconds[name] += median
    return seconds


def leaked_bytes(bundle: Bundle, engine: Engine, gpu: Gpu) -> int:
    """GPU memory lost in SHAPE_CHANGES changes of shape, as some TensorRT versions lose it with plugins."""
    by_shape = {tuple(array.shape for array in inputs.values()): inputs for inputs in _stored_inputs(bundle)}
    pair = sorted(by_shape.values(), key=lambda inputs: sum(array.size for array in inputs.values()))[:2]
    if len(pair) < 2:
        return 0
    with closing(TensorRtRuntime(engine.flavour, engine.plan, gpu)) as runtime:
        # A leak shows in every stretch. The first allocations, or another program's, show in one.
        return max(min(_lost(runtime, pair) for _ in range(3)), 0)


def _lost(runtime: TensorRtRuntime, pair: Sequence[Arrays]) -> int:
    with runtime.device as device:
        before = device.free_memory()
        for change in range(SHAPE_CHANGES):
            runtime.run(pair[change % 2])
        return before - device.free_memory()
