"""Fused nodes to plugin nodes, and back from a plugin node to its kernel."""

from collections.abc import Callable, Sequence

import onnx_ir as ir
from onnx_ir.passes import common as passes

from . import affinity, mlstm
from .contracts import CONCAT_AFFINITY, DOMAIN, MLSTM, WITH_KERNELS, Contract
from .launch import Call, Tensor
from .nodes import PLUGIN_DOMAIN, Nodes, NoKernelError, stand_for

PLUGINS = {plugin.name: plugin for plugin in (*affinity.PLUGINS, *mlstm.PLUGINS)}

_CONTRACTS = {contract.name: contract for contract in WITH_KERNELS}
_LOWERINGS: dict[Contract, Callable[..., Sequence[ir.Value]]] = {
    CONCAT_AFFINITY: affinity.lower_affinity,
    MLSTM: mlstm.lower_mlstm,
}
_TYPES = (ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.INT32)


def lower(model: ir.Model) -> None:
    """Replace each fused node that has kernels with plugin nodes, in place."""
    graph = model.graph
    for node in [node for node in graph if node.domain == DOMAIN and node.op_type in _CONTRACTS]:
        contract = _CONTRACTS[node.op_type]
        for value, operand in zip(node.inputs, contract.inputs, strict=True):
            assert value is not None
            if value.dtype not in _TYPES:
                raise NoKernelError(f"{contract.name}'s {operand.name} has the type {value.dtype}")
            if value.shape is None:
                value.shape = ir.Shape([None] * len(operand.shape))
        results = _LOWERINGS[contract](Nodes(graph, node), *node.inputs)
        ir.convenience.replace_all_uses_with(node.outputs, results, replace_graph_outputs=True)
        graph.remove(node, safe=True)
        for old, new in zip(node.outputs, results, strict=True):
            new.name, new.shape = old.name, old.shape or new.shape
        model.opset_imports[PLUGIN_DOMAIN] = 1
    for tidy in (passes.RemoveUnusedNodesPass, passes.RemoveUnusedFunctionsPass, passes.NameFixPass):
        tidy()(model)


def plugin_nodes(model: ir.Model) -> list[ir.Node]:
    return [node for node in model.graph if node.domain == PLUGIN_DOMAIN]


def call_of(node: ir.Node, inputs: Sequence[Tensor] | None = None) -> Call:
    """Without `inputs`, the call is good for compiling but has no real sizes."""
    plugin = PLUGINS[node.op_type]
    attributes = {name: node.attributes[name].as_int() for name in plugin.attributes}
    return Call(plugin, tuple(inputs or map(stand_for, node.inputs)), attributes)
