"""onnx-shape-inference, taught the arithmetic on lengths that PyTorch's exporters write, and where it guesses."""

from collections.abc import Callable
from functools import partial

import onnx_ir as ir
import sympy
from onnx.defs import onnx_opset_version
from onnx_shape_inference import ShapeInferenceContext, ShapeInferenceError, infer_symbolic_shapes, registry

from .graphs import OPSET

__all__ = ["ShapeInferenceError", "infer_symbolic_shapes"]

Length = int | ir.SymbolicDim
Lengths = list[Length]
Infer = Callable[[ShapeInferenceContext, ir.Node], None]
Correction = Callable[[ShapeInferenceContext, ir.Node, int, ir.SymbolicDim, Length], Length]
Known = Callable[[ir.Value | None], Lengths]  # empty where the elements are not known
Rule = Callable[[ir.Node, Known], Lengths]


def _wrap(op_type: str, infer: Callable[[Infer, ShapeInferenceContext, ir.Node], None]) -> None:
    """At every opset that a graph has by now, `infer` gets the library's own function to call."""
    registry.collect()
    usual = {opset: registry.get("", op_type, opset) for opset in range(OPSET, onnx_opset_version() + 1)}
    for opset, function in usual.items():
        registry.register("", op_type, opset)(partial(infer, function))


def _also_for(op_type: str) -> Callable[[Rule], Rule]:
    """The rule gives the elements of the node's output, where it can tell."""

    def register(rule: Rule) -> Rule:
        def infer(usual: Infer, context: ShapeInferenceContext, node: ir.Node) -> None:
            usual(context, node)
            if lengths := rule(node, lambda value: (value and context.get_symbolic_value(value)) or []):
                context.set_symbolic_value(node.outputs[0], lengths)

        _wrap(op_type, infer)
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


def _correcting(*op_types: str) -> Callable[[Correction], Correction]:
    """The correction gives the length of an axis of the output, from the input's and the one inferred."""

    def register(correction: Correction) -> Correction:
        def infer(usual: Infer, context: ShapeInferenceContext, node: ir.Node) -> None:
            usual(context, node)
            source, shape = node.inputs[0], node.outputs[0].shape
            if source is not None and source.shape is not None and shape is not None:
                sizes = [
                    correction(context, node, axis, before, after) if isinstance(before, ir.SymbolicDim) else after
                    for axis, (before, after) in enumerate(zip(source.shape, shape, strict=True))
                ]
                for output in node.outputs:
                    output.shape = ir.Shape(sizes)

        for op_type in op_types:
            _wrap(op_type, infer)
        return correction

    return register


@_correcting("Slice")
def _slice_past_the_end(
    context: ShapeInferenceContext, node: ir.Node, _: int, before: ir.SymbolicDim, after: Length
) -> Length:
    """The library takes x[:10] to have 10 elements, however short x is."""
    if not isinstance(after, int):
        return after
    starts, *steps = (context.get_symbolic_value(each) or [None] for each in node.inputs[1::3] if each is not None)
    if set(starts) == {0} and all(set(each) == {1} for each in steps):
        return ir.SymbolicDim(sympy.Min(before._expr, after)) if after > 1 else after
    unknown: ir.SymbolicDim = context.new_symbolic_dim()
    return unknown


@_correcting("MaxPool", "AveragePool", "LpPool")
def _window_past_the_end(
    _: ShapeInferenceContext, node: ir.Node, axis: int, before: ir.SymbolicDim, after: Length
) -> Length:
    """With `ceil_mode`, a last window that would start in the padding is dropped."""
    if axis < 2 or isinstance(after, int) or not node.attributes.get_int("ceil_mode"):
        return after
    kernel = node.attributes.get_ints("kernel_shape", ())
    stride = node.attributes.get_ints("strides", [1] * len(kernel))[axis - 2]
    start, end = node.attributes.get_ints("pads", [0, 0] * len(kernel))[axis - 2 :: len(kernel)]
    return after if kernel[axis - 2] - end >= stride else (before + (start - 1)) // stride + 1
