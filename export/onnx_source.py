"""A user's `.onnx` file, with its non-local blocks fused. The untouched graph is the reference."""

from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

import onnx
import onnx.version_converter
import onnx_ir as ir
from onnx_ir.passes import common as passes
from onnxscript.optimizer import optimize_ir

from ..engines.errors import InputError, concerning, reading
from ..engines.manifest import InputSpec, Shape, format_shape
from ..engines.runtime import OnnxRuntime
from ..plugins import DOMAIN
from .affinity.rewrite import fused_draft
from .draft import Draft
from .graphs import IR_VERSION, OPSET
from .options import Options
from .tensor_cases import input_specs, tensor_cases
from .tracing import quiet


def _read(path: Path) -> ir.Model:
    with reading(path, "an ONNX model"):
        proto = onnx.load(path, format="protobuf")
        onnx.checker.check_model(path)
        opsets = {each.domain: each.version for each in proto.opset_import}
        if DOMAIN in opsets:
            raise InputError(f"{path}: already a trifuse graph; export the model that it was made from")
        if opsets[""] < OPSET:
            proto = onnx.version_converter.convert_version(proto, OPSET)
    model = ir.from_proto(proto)
    model.ir_version = max(model.ir_version, IR_VERSION)
    passes.RemoveInitializersFromInputsPass()(model)
    for value in (*model.graph.inputs, *model.graph.outputs):
        if not isinstance(value.type, ir.TensorType):
            raise InputError(f"{path}: {value.name!r} is not a tensor, and a bundle takes and gives only those")
    return model


def _declared(value: ir.Value) -> tuple[str, Shape | None]:
    assert value.dtype is not None and value.shape is not None
    return value.dtype.numpy().name, value.shape.numpy() if value.shape.is_static() else None


def _simplify(model: ir.Model, specs: Sequence[InputSpec]) -> None:
    """Fold the shape arithmetic, so that the sizes which prove a rewrite exact are known."""
    if not any(spec.dynamic_axes for spec in specs):
        for value, spec in zip(model.graph.inputs, specs, strict=True):
            value.shape = ir.Shape(spec.opt)
        for node in model.graph:
            for value in node.outputs:
                if value.shape is not None and value.shape.is_dynamic():
                    value.shape = ir.Shape([size if isinstance(size, int) else None for size in value.shape])

    def builds_a_shape(node: ir.Node) -> bool | None:
        result = node.outputs[0]
        is_vector = result.shape is not None and len(result.shape) == 1
        return (node.op_type == "ConstantOfShape" and result.dtype == ir.DataType.INT64 and is_vector) or None

    with quiet():
        optimize_ir(model, num_iterations=4, should_fold=builds_a_shape)
        passes.ShapeInferencePass()(model)


def convert_onnx(path: Path, options: Options) -> Draft:
    options.allow_only("example_inputs", "inputs", "dynamic", source="an ONNX file")
    model = _read(path)
    declared = {str(value.name): _declared(value) for value in model.graph.inputs}
    if options.example_inputs and len(options.example_inputs) != len(declared):
        raise InputError(f"{path}: takes {len(declared)} inputs, got {len(options.example_inputs)} examples")
    examples = {name: each.numpy() for name, each in zip(declared, options.example_inputs, strict=False)}
    declared |= {name: (declared[name][0], array.shape) for name, array in examples.items()}
    specs = input_specs(declared, options)
    for value, spec in zip(model.graph.inputs, specs, strict=True):
        own = tuple(size if isinstance(size, int) else None for size in value.shape or ())
        if len(own) != len(spec.min) or any(
            size is not None and not size == low == high
            for size, low, high in zip(own, spec.min, spec.max, strict=True)
        ):
            raise InputError(f"{path}: input {spec.name!r} is {format_shape(own)}, not {spec.shape_range}")

    with concerning(path), closing(OnnxRuntime(str(path), optimise=False)) as untouched:
        cases = tensor_cases(specs, examples, untouched.run)
    _simplify(model, specs)
    return fused_draft(model, specs, cases)
