"""`MLSTM` layers inside a user's own network, traced as the fused op and not step by step."""

from contextlib import AbstractContextManager

import onnx_ir as ir
import torch
from torch import Tensor, nn

from ...engines.manifest import Site
from ...plugins import DOMAIN, MLSTM
from ..graphs import fused_sites
from ..tracing import standing_in
from . import reference
from .graph import define_mlstm


def _as_one_node(
    layer: reference.MLSTM, x: Tensor, h0: Tensor, c0: Tensor, lengths: Tensor
) -> tuple[Tensor, reference.State]:
    batch, steps, hidden = x.shape[0], x.shape[1], layer.hidden
    x = x.transpose(0, 1).flatten(0, 1)
    rows = torch.arange(steps * batch, dtype=torch.int32).reshape(steps, batch)
    # The op takes lengths from 1 to steps, and nothing validates those of a user's graph.
    valid = lengths.clamp(1, steps).to(torch.int32)
    state = [each.expand(batch, hidden) for each in (h0, c0)]
    h_steps, h, c = torch.onnx.ops.symbolic_multi_out(
        f"{DOMAIN}::{MLSTM.name}",
        [x @ layer.wmx, x @ layer.wx + layer.b, rows, valid, layer.wmh, layer.wh, *state],
        dtypes=[torch.float32] * 3,
        shapes=[[steps, batch, hidden], [batch, hidden], [batch, hidden]],
        version=1,
    )
    running = (torch.arange(steps) < lengths.unsqueeze(1)).unsqueeze(2)
    h_steps = torch.where(running, h_steps.transpose(0, 1), 0.0)
    return h_steps, (torch.where(running[:, 0], h, h0), torch.where(running[:, 0], c, c0))


def fusing_layers(module: nn.Module) -> AbstractContextManager[None]:
    return standing_in(module, reference.MLSTM, "recurrence", _as_one_node, "step")


def define_layers(model: ir.Model, precision: str) -> list[Site]:
    """Give the traced nodes their body."""
    if sites := fused_sites(model, MLSTM):
        define_mlstm(model, precision)
    return sites
