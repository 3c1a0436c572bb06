"""`MLSTM` layers inside a user's own network, traced as the fused op and not step by step."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import onnx_ir as ir
import torch
from torch import Tensor, nn

from ...engines.manifest import Site
from ...plugins import DOMAIN, MLSTM
from ..graphs import module_of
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


@contextmanager
def fusing_layers(module: nn.Module) -> Iterator[None]:
    """A subclass with a step or a recurrence of its own computes something else, and is traced as it is."""
    layers = [
        each
        for each in module.modules()
        if isinstance(each, reference.MLSTM)
        and all(
            getattr(getattr(each, name), "__func__", None) is getattr(reference.MLSTM, name)
            for name in ("step", "recurrence")
        )
    ]
    for layer in layers:
        vars(layer)["recurrence"] = partial(_as_one_node, layer)
    try:
        yield
    finally:
        for layer in layers:
            del vars(layer)["recurrence"]


def define_layers(model: ir.Model, precision: str) -> list[Site]:
    """Give the traced nodes their body."""
    nodes = [node for node in model.graph if (node.domain, node.op_type) == (DOMAIN, MLSTM.name)]
    if nodes:
        define_mlstm(model, precision)
    return [Site(MLSTM.name, module_of(node)) for node in nodes]
