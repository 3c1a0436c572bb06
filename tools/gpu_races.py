"""Our kernels and what a PyTorch user would run in their place, as calls on the same tensors."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import DTypeLike
from torch import Tensor

from ..engines.files import Array
from ..export.affinity import NonLocalBlock
from ..plugins import CONCAT_AFFINITY, MLSTM, Contract, launch
from ..plugins.lowering import call_of
from .sample_ops import affinity_inputs, fused_alone, lowered, mlstm_inputs
from .samples import seeded, with_seeded_weights


@dataclass(frozen=True)
class Place:
    device: str
    launch: Callable[[launch.Call, Sequence[Tensor], Sequence[Tensor]], None]

    def tensors(self, arrays: Sequence[Array]) -> list[Tensor]:
        return [torch.tensor(array, device=self.device) for array in arrays]

    def kernels(self, contract: Contract, arrays: Sequence[Array]) -> Callable[..., list[Tensor]]:
        """The op's plugin nodes, as a function of tensors like `arrays`."""
        graph = lowered(fused_alone(contract, arrays)[0]).graph
        constants = {
            name: torch.tensor(value.const_value.numpy(), device=self.device)
            for name, value in graph.initializers.items()
            if value.const_value is not None
        }

        def run(*tensors: Tensor) -> list[Tensor]:
            known = dict(zip((each.name for each in contract.inputs), tensors, strict=True)) | constants
            for node in graph:
                inputs = [known[str(value.name)].contiguous() for value in node.inputs if value is not None]
                if node.op_type == "Reshape":  # the divisor, as a vector
                    outputs = [inputs[0].reshape(1)]
                else:
                    kinds = [launch.Tensor(str(each.dtype).removeprefix("torch."), each.shape) for each in inputs]
                    call = call_of(node, kinds)
                    outputs = [
                        inputs[0].new_empty(each.shape, dtype=getattr(torch, each.dtype))
                        for each in call.launch.outputs
                    ]
                    self.launch(call, inputs, outputs)
                known |= {str(value.name): each for value, each in zip(node.outputs, outputs, strict=True)}
            return [known[str(value.name)] for value in graph.outputs]

        return run


@dataclass(frozen=True)
class Pair:
    workload: str
    peer_name: str
    ours: Callable[[], Tensor]
    peer: Callable[[], Tensor]
    steps: int = 1


def affinity_pair(place: Place, side: int, channels: int, dtype: DTypeLike) -> Pair:
    arrays = affinity_inputs(1, side * side, side * side, channels, dtype)
    a, b, g, divisor = tensors = place.tensors(arrays)
    ours = place.kernels(CONCAT_AFFINITY, arrays)
    peer = torch.compile(lambda a, b, g: torch.relu(a[:, :, None] + b[:, None, :]) @ g / divisor, dynamic=False)
    workload = f"affinity, {side}x{side}, {channels} channels, {np.dtype(dtype)}"
    return Pair(workload, "torch.compile", lambda: ours(*tensors)[0], lambda: peer(a, b, g))


def block_pair(place: Place, side: int, channels: int) -> Pair:
    """PyTorch's own layers stand around our kernels, where an engine would have TensorRT's."""
    block = with_seeded_weights(NonLocalBlock(channels, sub_sample=True)).to(place.device).requires_grad_(False)
    with seeded(0):
        x = torch.randn(1, channels, side, side).to(place.device)
    arrays = affinity_inputs(1, side * side, (side // 2) ** 2, channels // 2)
    affinity, divisor = place.kernels(CONCAT_AFFINITY, arrays), place.tensors(arrays)[3]
    w_theta, w_phi = block.w.weight.view(2, 1, -1)
    theta = dict(block.theta.named_parameters())
    w_a, bias_a = w_theta @ theta["weight"].flatten(1), w_theta @ theta["bias"]

    def ours() -> Tensor:
        a, b = (w_a @ x.flatten(2))[:, 0] + bias_a, (w_phi @ block.pool(block.phi(x)).flatten(2))[:, 0]
        (y,) = affinity(a, b, block.pool(block.g(x)).flatten(2).transpose(1, 2), divisor)
        z: Tensor = block.norm(block.w_z(y.transpose(1, 2).unflatten(2, (side, side)))) + x
        return z

    return Pair(f"block, {side}x{side}, {channels} channels, pooled", "the usual block", ours, lambda: block(x))


def mlstm_pair(place: Place, hidden: int, batch: int, steps: int, dtype: DTypeLike) -> Pair:
    """Both sides start from the same tables, keep c in fp32, and give every step's h."""
    arrays = mlstm_inputs(hidden, [steps] * batch, dtype, dtype)
    mx_table, zx_table, rows, _, wmh, wh, h0, c0 = tensors = place.tensors(arrays)
    ours = place.kernels(MLSTM, arrays)

    def loop() -> Tensor:
        h, c, h_steps = h0, c0, []
        for mx, zx in zip(mx_table[rows], zx_table[rows], strict=True):
            z = torch.addmm(zx, mx * (h @ wmh), wh)
            i, f, o = torch.sigmoid(z[:, : 3 * hidden]).chunk(3, dim=1)
            c = torch.addcmul(f * c, i, torch.tanh(z[:, 3 * hidden :]))
            h_steps.append(h := torch.mul(o, torch.tanh(c), out=torch.empty_like(h)))
        return torch.stack(h_steps)

    workload = f"mLSTM-{hidden}, {batch} x {steps} steps, {np.dtype(dtype)}"
    return Pair(workload, "the PyTorch loop", lambda: ours(*tensors)[0], loop, steps)
