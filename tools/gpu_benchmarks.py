"""Times our kernels beside PyTorch on the GPU, both replayed as CUDA graphs. Prints a line of JSON for each."""

import json
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..engines.gpu import require_gpu
from ..engines.launcher import Launcher
from ..engines.metrics import TENSOR_TOLERANCE, relative_error
from ..engines.timing import side_by_side
from ..plugins.launch import Call
from .gpu_races import Pair, Place, affinity_pair, block_pair, mlstm_pair

# The two sides round to fp16 at different places, and PyTorch rounds the affinities and the gates too.
_FP16_AGREEMENT = 1e-2
_SHORT_CALLS_PER_GRAPH = 10  # so that launching the graph is no part of the time

# Each with the ratio that trifuse aims at, if it has one.
_WORKLOADS: list[tuple[Callable[[Place], Pair], float | None]] = [
    (partial(affinity_pair, side=112, channels=256, dtype=np.float32), 2),
    (partial(affinity_pair, side=112, channels=256, dtype=np.float16), 2),
    (partial(block_pair, side=56, channels=256), 50),
    (partial(mlstm_pair, hidden=1900, batch=1, steps=238, dtype=np.float16), 2),
    (partial(mlstm_pair, hidden=1900, batch=64, steps=238, dtype=np.float16), 1.5),
    (partial(affinity_pair, side=27, channels=100, dtype=np.float32), None),
    (partial(mlstm_pair, hidden=1900, batch=12, steps=100, dtype=np.float16), None),
    *((partial(mlstm_pair, hidden=1900, batch=batch, steps=100, dtype=np.float32), None) for batch in (1, 64)),
    *((partial(mlstm_pair, hidden=hidden, batch=1, steps=100, dtype=np.float32), None) for hidden in (64, 256)),
    (partial(mlstm_pair, hidden=4096, batch=1, steps=100, dtype=np.float16), None),
]

# Gives a call that repeats the work so many times and waits for it, and the tensor that then holds the result.
Repeat = Callable[[Callable[[], Tensor], int], tuple[Callable[[], object], Tensor]]


def _as_graph(call: Callable[[], Tensor], times: int) -> tuple[Callable[[], object], Tensor]:
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        call()  # compiles and loads, which a capture may not
    torch.cuda.synchronize()
    with torch.cuda.graph(graph, stream=stream):
        for _ in range(times):
            result = call()

    def replay() -> None:
        graph.replay()
        torch.cuda.synchronize()

    return replay, result


def raced(pair: Pair, target: float | None, repeat: Repeat) -> dict[str, Any]:
    """No time is given unless both sides agree."""
    times = 1 if pair.steps > 1 else _SHORT_CALLS_PER_GRAPH
    (ours, our_result), (peer, peer_result) = repeat(pair.ours, times), repeat(pair.peer, times)
    seconds = side_by_side({"ours": ours, "peer": peer}, rounds=5, turn=0.05)
    error = relative_error(our_result.float().cpu().numpy(), peer_result.float().cpu().numpy())
    row = {"workload": pair.workload, "peer": pair.peer_name, "target_ratio": target}
    if error > (_FP16_AGREEMENT if our_result.dtype == torch.float16 else TENSOR_TOLERANCE):
        return row | {"agrees": False, "difference": f"{error:.1e}"}
    return row | {
        "agrees": True,
        "difference": f"{error:.1e}",
        "microseconds": seconds["ours"] / times * 1e6,
        "microseconds_a_step": seconds["ours"] / pair.steps * 1e6 if pair.steps > 1 else None,
        "peer_microseconds": seconds["peer"] / times * 1e6,
        "ratio": seconds["peer"] / seconds["ours"],
    }


def main() -> None:
    torch.backends.cudnn.allow_tf32 = False  # an engine has it off
    launcher = Launcher(require_gpu())

    def launch(call: Call, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        sources, targets = ([each.data_ptr() for each in tensors] for tensors in (inputs, outputs))
        launcher.launch(call, sources, targets, torch.cuda.current_stream().cuda_stream)

    for make, target in _WORKLOADS:
        try:
            print(json.dumps(raced(make(Place("cuda", launch)), target, _as_graph)), flush=True)
        except torch.OutOfMemoryError:
            print(json.dumps({"workload": repr(make), "not_run": "it does not fit this GPU's memory"}), flush=True)
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
