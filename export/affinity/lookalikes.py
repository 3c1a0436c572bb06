"""Concatenations and sums of repeated queries and keys in which no block was found, to be listed too."""

from collections.abc import Container, Iterator

import onnx_ir as ir

from .linear import moved, op_type, operands, summands
from .match import reads_shape
from .sizes import UNKNOWN_SHAPES, NotExactError, elements
from .terms import aligned, contiguous

_RESHAPES = ("Reshape", "Unsqueeze", "Squeeze", "Transpose")


def _is_repeated(value: ir.Value) -> bool:
    while (node := value.producer()) and op_type(node) in _RESHAPES:
        value = operands(node)[0]
    return node is not None and op_type(node) in ("Expand", "Tile")


def _repeats_two_ways(join: ir.Node) -> bool:
    """Whether two inputs are each repeated along an axis on which the other varies."""
    views = []
    for term in summands(join):
        while (node := term.source.producer()) and (move := moved(node)):
            term = move(term)
        views += [] if term.is_constant else [term.axes]
    columns = aligned(contiguous([elements(join.outputs[0])]), *views)
    varying = [
        {index for index, column in enumerate(columns) if column[1 + view].stride} for view in range(len(views))
    ]
    return any(one - other and other - one for one in varying for other in varying)


def _what_follows(value: ir.Value) -> str:
    """The first thing on the way from the pairs that a block cannot hold."""
    while readers := [node for node in value.consumers() if not reads_shape(node)]:
        node = readers[0]
        if op_type(node) == "Relu":
            return "what follows its ReLU was not recognised as a sum of values over the keys"
        try:
            _ = moved(node) or summands(node)
        except NotExactError as reason:
            return str(reason)
        value = node.outputs[0]
    return "no ReLU and no sum over the keys follow its pairs"


def lookalikes(graph: ir.Graph, explained: Container[ir.Value]) -> Iterator[tuple[ir.Node, str]]:
    """Each such node with the reason."""
    for node in graph:
        if op_type(node) not in ("Concat", "Add") or node.outputs[0] in explained:
            continue
        if node.outputs[0].dtype == ir.DataType.INT64 or sum(map(_is_repeated, operands(node))) < 2:
            continue
        try:
            if _repeats_two_ways(node):
                yield node, _what_follows(node.outputs[0])
        except NotExactError:
            yield node, UNKNOWN_SHAPES
