"""The int8 of a bundle's graph, which suits a CPU, changed to what TensorRT takes."""

from collections.abc import Container

import numpy as np
import onnx
from onnx.numpy_helper import from_array, to_array

from ..plugins.contracts import DOMAIN, INT8_ZERO, MLSTM, MLSTM_INT8


def _forget_types(graph: onnx.GraphProto, names: Container[str]) -> None:
    for value in [value for value in graph.value_info if value.name in names]:
        graph.value_info.remove(value)


def widen_mlstm(graph: onnx.GraphProto) -> None:
    """TensorRT has no product of rows with a scale each, so an int8 mLSTM's weights go to it as fp16."""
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
    _forget_types(graph, stored)


def centre_activations(graph: onnx.GraphProto) -> None:
    """A detector's unsigned ranges become the signed ones, centred on zero, that cover them."""
    stored = {each.name: each for each in graph.initializer}
    quantisers = [(index, node) for index, node in enumerate(graph.node) if node.op_type == "QuantizeLinear"]
    zeros = {tuple(node.input[1:]): int(to_array(stored[node.input[2]])) for _, node in quantisers}
    _forget_types(graph, {*stored, *(node.output[0] for _, node in quantisers)})
    for index, node in reversed(quantisers):
        if not zeros[tuple(node.input[1:])]:  # the range itself stood for a ReLU
            relu = onnx.helper.make_node("Relu", node.input[:1], [f"{node.output[0]}.relu"])
            node.input[0] = relu.output[0]
            graph.node.insert(index, relu)
    for (scale, zero), middle in zeros.items():
        stored[scale].CopyFrom(
            from_array(np.array(to_array(stored[scale]) * max(middle, 255 - middle) / 127, np.float32), scale)
        )
        stored[zero].CopyFrom(from_array(np.array(0, np.int8), zero))
