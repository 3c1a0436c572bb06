"""A lowered graph without TensorRT: plugin nodes run as our kernels, and the rest on ONNX Runtime."""

from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common as passes

from ..plugins.launch import Call, Tensor
from ..plugins.lowering import call_of, plugin_nodes
from .files import Array, Arrays
from .runtime import OnnxRuntime

# Runs one kernel from host inputs into host outputs.
Execute = Callable[[Call, Sequence[Array], Sequence[Array]], None]


def _poisoned(tensor: Tensor) -> Array:
    """NaN or -1, so that an element which a kernel fails to write cannot pass."""
    array = np.empty(tensor.shape, tensor.dtype)
    array.view(np.uint8).fill(0xFF)
    return array


def _standard_part(model: ir.Model, wanted: Sequence[str]) -> tuple[OnnxRuntime, list[str]]:
    """A session that computes `wanted` from the model's inputs and the outputs of plugins, and what it takes."""
    part = model.clone()
    graph, values = part.graph, ir.convenience.create_value_mapping(part.graph)
    graph.outputs[:] = [values[name] for name in wanted]
    for node in reversed(plugin_nodes(part)):
        for output in node.outputs:
            graph.inputs.append(given := ir.Value(name=output.name, type=output.type, shape=output.shape))
            output.replace_all_uses_with(given)
        graph.remove(node, safe=True)
    passes.RemoveUnusedNodesPass()(part)
    graph.inputs[:] = [value for value in graph.inputs if value.uses()]
    return OnnxRuntime(ir.to_proto(part).SerializeToString()), [str(value.name) for value in graph.inputs]


class KernelRuntime:
    backend = "kernels"

    def __init__(self, lowered: ir.Model, execute: Execute) -> None:
        self._model, self._execute = lowered, execute
        self._parts: dict[tuple[str, ...], tuple[OnnxRuntime, list[str]]] = {}

    def run(self, inputs: Arrays) -> Arrays:
        graph = self._model.graph
        constants = {name: value.const_value for name, value in graph.initializers.items()}
        known = {name: tensor.numpy() for name, tensor in constants.items() if tensor is not None} | inputs
        for node in plugin_nodes(self._model):
            arrays = self._values([str(value.name) for value in node.inputs if value is not None], known)
            call = call_of(node, [Tensor(array.dtype.name, array.shape) for array in arrays])
            outputs = [_poisoned(tensor) for tensor in call.launch.outputs]
            self._execute(call, [np.ascontiguousarray(array) for array in arrays], outputs)
            known |= {str(value.name): array for value, array in zip(node.outputs, outputs, strict=True)}
        names = [str(value.name) for value in graph.outputs]
        return dict(zip(names, self._values(names, known), strict=True))

    def _values(self, names: Sequence[str], known: Arrays) -> list[Array]:
        if missing := tuple(dict.fromkeys(name for name in names if name not in known)):
            if missing not in self._parts:
                self._parts[missing] = _standard_part(self._model, missing)
            session, needed = self._parts[missing]
            known |= session.run({name: known[name] for name in needed})
        return [known[name] for name in names]

    def close(self) -> None:
        self._parts.clear()
