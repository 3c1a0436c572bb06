"""`GridSensitiveDecode` inside a network, traced as the fused op."""

from contextlib import AbstractContextManager

import onnx_ir as ir
import torch
from torch import Tensor, nn

from ...engines.manifest import Site
from ...plugins import DOMAIN, GRID_SENSITIVE_DECODE
from ..graphs import define, fused_sites, is_fused
from ..tracing import standing_in
from .decode import grid_sensitive_decode
from .reference import GridSensitiveDecode


def _as_one_node(level: GridSensitiveDecode, head: Tensor) -> tuple[Tensor, Tensor]:
    (batch, channels, rows, columns), anchors = head.shape, len(level.anchors)
    constants = level.anchors, [float(each) for each in level.stride], level.squared, float(level.alpha)
    boxes, scores = torch.onnx.ops.symbolic_multi_out(
        f"{DOMAIN}::{GRID_SENSITIVE_DECODE.name}",
        [head, *map(torch.tensor, constants)],
        dtypes=[torch.float32] * 2,
        shapes=[[batch, rows * columns * anchors, width] for width in (4, channels // anchors - 5)],
        version=1,
    )
    return boxes, scores


def fusing_heads(module: nn.Module) -> AbstractContextManager[None]:
    return standing_in(module, GridSensitiveDecode, "decode", _as_one_node)


def define_heads(model: ir.Model) -> list[Site]:
    """Give the traced nodes their body, and their constants names by which a reader can find them."""
    nodes = [node for node in model.graph if is_fused(node, GRID_SENSITIVE_DECODE)]
    for index, node in enumerate(nodes):
        for operand, value in zip(GRID_SENSITIVE_DECODE.inputs, node.inputs, strict=True):
            if value is not None and value.is_initializer():
                value.name = f"head{index}.{operand.name}"
    if sites := fused_sites(model, GRID_SENSITIVE_DECODE):
        define(model, GRID_SENSITIVE_DECODE, grid_sensitive_decode)
    return sites
