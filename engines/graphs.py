"""A bundle's graph in the two forms that TensorRT can get: portable, and lowered to plugins."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from ..plugins.contracts import DOMAIN, INT8_ZERO, MLSTM, MLSTM_INT8, ON_TENSORRT, WITH_KERNELS
from .bundle import MODEL, Bundle
from .errors import BackendUnavailableError, InputError, require

if TYPE_CHECKING:
    import onnx
    import onnx_ir as ir


def _widen_int8(graph: "onnx.GraphProto") -> None:
    """TensorRT has no product of rows with a scale each, so an int8 mLSTM's weights go to it as fp16."""
    from onnx.numpy_helper import from_array, to_array

    stored = {each.name: each for each in graph.initializer}
    for node in graph.node:
        if (node.domain, node.op_type) == (DOMAIN, MLSTM_INT8.name):
            named = {
                each.name: stored[name]
                for each, name in zip(MLSTM_INT8.inputs, node.input, strict=True)
                if name in stored
            }
            turn = to_array(named["turn"])
            for name in ("wmh", "wh"):
                turned = (to_array(named[name]).astype("float32") - INT8_ZERO) * to_array(named[f"{name}_scale"])
                w = (turn @ turned.reshape(-1, len(turn), turned.shape[1])).reshape(turned.shape)
                named[name].CopyFrom(from_array(w.astype("float16"), named[name].name))
            node.op_type = MLSTM.name
            del node.input[len(MLSTM.inputs) :]
    # What the file says of a weight's type would now be wrong.
    for value in [value for value in graph.value_info if value.name in stored]:
        graph.value_info.remove(value)


def portable_graph(bundle: Bundle) -> bytes:
    """With the bodies that are meant for TensorRT. It would freeze an input at its default, so the defaults go."""
    import onnx

    model = onnx.load_from_string(bundle.read(MODEL))
    _widen_int8(model.graph)
    names = {each.name for each in model.functions}
    for function in list(model.functions):
        if function.name + ON_TENSORRT in names or function.name == MLSTM_INT8.name:
            model.functions.remove(function)
        else:
            function.name = function.name.removesuffix(ON_TENSORRT)
    inputs = {each.name for each in model.graph.input}
    for index in reversed(range(len(model.graph.initializer))):
        if model.graph.initializer[index].name in inputs:
            del model.graph.initializer[index]
    graph: bytes = model.SerializeToString()
    return graph


def require_kernels(bundle: Bundle) -> None:
    names = [contract.name for contract in WITH_KERNELS]
    if not any(site.op in names and not site.reason for site in bundle.manifest.sites):
        raise InputError(f"{bundle.path}: only {' and '.join(names)} have kernels, and this graph has neither")
    require_triton()


def require_triton() -> None:
    require("plugins", "triton", "onnx", "onnx_ir")


@contextmanager
def lowered_graph(bundle: Bundle, *, interpreted: bool = False) -> Iterator["ir.Model"]:
    """For a child process: Triton chooses between compiling and interpreting once, when it is imported."""
    os.environ["TRITON_INTERPRET"] = str(int(interpreted))
    import onnx
    import onnx_ir as ir

    from ..plugins.lowering import lower
    from ..plugins.nodes import NoKernelError

    model = ir.from_proto(onnx.load_from_string(portable_graph(bundle)))
    try:
        lower(model)
        yield model
    except NoKernelError as reason:
        raise BackendUnavailableError(f"{bundle.path}: {reason}") from reason
