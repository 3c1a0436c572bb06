"""The shape of every value in a user's `.onnx` file, as far as it follows from the inputs' ranges."""

from collections.abc import Sequence

import onnx_ir as ir
from onnx_ir.passes import common as passes
from onnxscript.optimizer import optimize_ir

from ..engines.manifest import InputSpec
from .tracing import quiet


def _name_axes(model: ir.Model, specs: Sequence[InputSpec], one_batch: bool) -> None:
    """An axis that does not vary gets its length, and one that does a name of its own within its input."""
    for number, (value, spec) in enumerate(zip(model.graph.inputs, specs, strict=True)):
        names = [str(size) for size in value.shape or ()]
        sizes: list[int | str] = list(spec.opt)
        for axis in spec.dynamic_axes:
            name = names[axis]
            is_usable = name.isidentifier() and name != "None" and names.count(name) == 1
            sizes[axis] = name if is_usable else f"input{number}_axis{axis}"
        if one_batch and 0 in spec.dynamic_axes:
            sizes[0] = f"batch_{spec.min[0]}_to_{spec.max[0]}"
        value.shape = ir.Shape(sizes)


def _builds_a_shape(node: ir.Node) -> bool | None:
    result = node.outputs[0]
    is_vector = result.shape is not None and len(result.shape) == 1
    return (node.op_type == "ConstantOfShape" and result.dtype == ir.DataType.INT64 and is_vector) or None


def _forget_shapes(graph: ir.Graph) -> None:
    for node in graph:
        for value in node.outputs:
            value.shape = None


def infer_shapes(model: ir.Model, specs: Sequence[InputSpec], one_batch: bool) -> None:
    """These must prove a rewrite, and the shapes that a file declares are often stale, so none is trusted."""
    from .shape_rules import ShapeInferenceError, infer_symbolic_shapes  # no other source needs that library

    graph = model.graph
    ranks = [len(value.shape or ()) for value in graph.outputs]
    _name_axes(model, specs, one_batch)
    _forget_shapes(graph)
    # A second round, since an If that asks for a length folds only once that length is known.
    for _ in range(2):
        with quiet():
            optimize_ir(model, num_iterations=4, should_fold=_builds_a_shape)
            _forget_shapes(graph)
            try:
                infer_symbolic_shapes(model, adopt_declared_symbols=False)
            except (ShapeInferenceError, ValueError):  # the graph may still run, and its blocks are then listed
                passes.ShapeInferencePass()(model)
        if not any(node.op_type == "If" for node in graph):
            break
    for value, rank in zip(graph.outputs, ranks, strict=True):
        value.shape = ir.Shape([None] * rank) if value.shape is None else value.shape
