"""Plugin nodes as TensorRT's ONNX parser expects them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from .contracts import DOMAIN
from .launch import Call, Plugin, Tensor

PLUGIN_DOMAIN = f"{DOMAIN}.plugins"


class NoKernelError(Exception):
    """The kernels cannot serve this graph or this GPU."""


def static_size(value: ir.Value, axis: int) -> int | None:
    size = value.shape[axis] if value.shape else None
    return size if isinstance(size, int) else None


def constant_array(value: ir.Value) -> NDArray[Any]:
    if value.const_value is None or value.is_graph_input():
        raise NoKernelError(f"the weights {value.name!r} are not constant")
    return value.const_value.numpy()


def stand_for(value: ir.Value | None) -> Tensor:
    """The value's type and rank, which is all that a kernel is compiled for."""
    assert value is not None and value.dtype is not None and value.shape is not None
    return Tensor(value.dtype.numpy().name, (1,) * len(value.shape))


class Nodes:
    """Inserts the nodes that replace `fused` before it."""

    def __init__(self, graph: ir.Graph, fused: ir.Node) -> None:
        self._graph, self._fused = graph, fused

    def _add(self, node: ir.Node) -> Sequence[ir.Value]:
        self._graph.insert_before(self._fused, node)
        return node.outputs

    def constant(self, array: NDArray[Any]) -> ir.Value:
        tensor = ir.tensor(array, name=f"{self._fused.outputs[0].name}.constant{len(self._graph.initializers)}")
        value = ir.val(tensor.name, tensor.dtype, array.shape, const_value=tensor)
        self._graph.register_initializer(value)
        return value

    def as_vector(self, scalar: ir.Value) -> ir.Value:
        vector = ir.val(None, scalar.dtype, (1,))
        self._add(ir.node("Reshape", [scalar, self.constant(np.ones(1, np.int64))], outputs=[vector]))
        return vector

    def plugin(self, plugin: Plugin, *inputs: ir.Value, **attributes: int) -> Sequence[ir.Value]:
        launch = Call(plugin, tuple(map(stand_for, inputs)), attributes).launch
        outputs = [
            ir.val(
                f"{self._fused.outputs[0].name}.{len(self._graph)}.{name}",
                ir.DataType.from_numpy(np.dtype(tensor.dtype)),
                (None,) * len(tensor.shape),
            )
            for name, tensor in zip(plugin.outputs, launch.outputs, strict=True)
        ]
        fields: dict[str, Any] = {"plugin_namespace": DOMAIN, "plugin_version": "1", "aot": 1, **attributes}
        return self._add(ir.node(plugin.name, inputs, fields, domain=PLUGIN_DOMAIN, outputs=outputs))
