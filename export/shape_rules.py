"""onnx-shape-inference, taught the arithmetic on lengths that PyTorch's exporters write and that it drops."""

from collections.abc import Callable

import onnx_ir as ir
from onnx_shape_inference import ShapeInferenceContext, ShapeInferenceError, infer_symbolic_shapes, registry

from .graphs import OPSET

__all__ = ["ShapeInferenceError", "infer_symbolic_shapes"]

Lengths = list[int | ir.SymbolicDim]
Known = Callable[[ir.Value | None], Lengths]  # empty where the elements are not known
Rule = Callable[[ir.Node, Known], Lengths]


def _also_for(op_type: str) -> Callable[[Rule], Rule]:
    """The rule gives the elements of the node's output, where it can tell."""
    registry.collect()
    usual = registry.get("", op_type, OPSET)

    def register(rule: Rule) -> Rule:
        def infer(context: ShapeInferenceContext, node: ir.Node) -> None:
            assert usual is not None
            usual(context, node)
            if lengths := rule(node, lambda value: (value and context.get_symbolic_value(value)) or []):
                context.set_symbolic_value(node.outputs[0], lengths)

        registry.register("", op_type, OPSET)(infer)
        return rule

    return register


@_also_for("Div")
def _floor_division(node: ir.Node, known: Known) -> Lengths:
    """Div rounds towards zero, which for a length is down."""
    lengths, divisors = map(known, node.inputs)
    if len(lengths) == len(divisors) == 1 and isinstance(lengths[0], ir.SymbolicDim) and divisors[0] != 0:
        return [lengths[0] // divisors[0]] if node.outputs[0].dtype == ir.DataType.INT64 else []
    return []


@_also_for("Where")
def _sizes_of_expand(node: ir.Node, known: Known) -> Lengths:
    """TorchScript expands to Where(sizes == -1, 1, sizes)."""
    condition, ones, sizes = node.inputs
    test = condition.producer() if condition else None
    if test is None or test.op_type != "Equal" or test.inputs[0] is not sizes:
        return []
    if set(known(test.inputs[1])) != {-1} or set(known(ones)) != {1}:
        return []
    return [1 if size == -1 else size for size in known(sizes)]


@_also_for("OneHot")
def _repeats_of_interleave(node: ir.Node, known: Known) -> Lengths:
    """TorchScript tiles one axis by OneHot(axis, rank, [1, repeats])."""
    axis, rank, values = map(known, node.inputs)
    if len(axis) == len(rank) == 1 and isinstance(axis[0], int) and isinstance(rank[0], int) and values:
        return [values[index == axis[0] % rank[0]] for index in range(rank[0])]
    return []
