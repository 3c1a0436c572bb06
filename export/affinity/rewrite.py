"""MatMul(Relu(Conv(Concat(θ, φ))) / divisor, g)  →  ConcatAffinity(w_θ·θ, w_φ·φ, g, divisor)

Pooling, normalisation and the output projection stay as the graph has them.
"""

import ast
from collections.abc import Sequence
from functools import reduce

import onnx_ir as ir
from onnxscript import OpBuilder

from ...engines.bundle import Case
from ...engines.files import Array
from ...engines.manifest import InputSpec, Site
from ...plugins import CONCAT_AFFINITY
from ..draft import Draft
from ..graphs import TOPK_LIMIT, builder, call_fused, weight
from .graph import concat_affinity
from .match import (
    Block,
    NotExactError,
    Size,
    candidates,
    made_by,
    pointwise_weights,
    prove,
    same_sizes,
    sizes,
)


def _scalar_per_position(op: OpBuilder, name: str, value: ir.Value, w: Array, bias: float) -> ir.Value:
    """w·value + bias as [batch, positions], with a 1x1 convolution that made the value folded into w."""
    source: ir.Value | None = value
    while (node := made_by(source, "Reshape", "Unsqueeze")) and same_sizes(
        sizes(node.inputs[0])[:2], sizes(value)[:2]
    ):
        source = node.inputs[0]
    if (conv := made_by(source, "Conv")) and (weights := pointwise_weights(conv)):
        source, w, bias = conv.inputs[0], w @ weights[0], bias + w @ weights[1]
    projected = op.MatMul(weight(op, f"{name}.w", w[None]), op.Reshape(source, [0, 0, -1]))
    result: ir.Value = op.Add(op.Squeeze(projected, [1]), weight(op, f"{name}.bias", bias))
    return result


def _replace(model: ir.Model, op: OpBuilder, block: Block, scope: str) -> None:
    queries: list[ir.Value] = []
    keys: list[ir.Value] = []
    for index, (part, w) in enumerate(zip(block.parts, block.w, strict=True)):
        term = _scalar_per_position(op, f"{scope}.part{index}", part.value, w, 0.0 if index else block.bias)
        (queries if part.is_query else keys).append(term)
    divisor = weight(op, f"{scope}.one", 1.0)
    for op_type, scalar in block.scalings:
        divisor = (op.Mul if op_type == "Div" else op.Div)(divisor, op.Squeeze(scalar))

    g, old = block.product.inputs[1], block.product.outputs[0]
    assert g is not None
    y = call_fused(
        model, op, CONCAT_AFFINITY, concat_affinity, reduce(op.Add, queries), reduce(op.Add, keys), g, divisor
    )
    y.shape, y.name, old.name = old.shape, old.name, f"{scope}.replaced"
    old.replace_all_uses_with(y, replace_graph_outputs=True)


def _where(conv: ir.Node) -> str:
    """The PyTorch module, if the exporter noted it."""
    scopes = ast.literal_eval(conv.metadata_props.get("pkg.torch.onnx.name_scopes", "[]"))
    return str(scopes[-2] if len(scopes) > 1 and scopes[-2] else conv.name or conv.outputs[0].name)


def _most_keys(keys: Size, model: ir.Model, specs: Sequence[InputSpec]) -> Size:
    """At the top of the input ranges, if the graph says how it follows from them."""
    if isinstance(keys, int):
        return keys
    largest = {
        str(size): high
        for value, spec in zip(model.graph.inputs, specs, strict=True)
        for size, high in zip(sizes(value), spec.max, strict=True)
    }
    return keys.evaluate(largest)


def fused_draft(model: ir.Model, specs: Sequence[InputSpec], cases: Sequence[Case]) -> Draft:
    """Fuse every block of `model` that is proved exact, and list each with what became of it."""
    op = builder(model)
    sites, obstacle = [], None
    for index, candidate in enumerate(candidates(model.graph)):
        where = _where(candidate.conv)
        try:
            block = prove(candidate)
        except NotExactError as reason:
            sites.append(Site(CONCAT_AFFINITY.name, where, str(reason)))
            continue
        _replace(model, op, block, f"affinity{index}")
        sites.append(Site(CONCAT_AFFINITY.name, where))
        if isinstance(keys := _most_keys(block.keys, model, specs), int) and keys > TOPK_LIMIT:
            obstacle = (
                f"the block at {where} has up to {keys} keys, and TensorRT sorts at most {TOPK_LIMIT}; "
                "build it with plugins, export it for a smaller input, or run it on ONNX Runtime"
            )
    return Draft("tensors", model, specs, cases, sites, tensorrt_obstacle=obstacle)
