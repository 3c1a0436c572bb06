"""Find the concatenation affinities in a graph, and prove from its shapes that each is one.

    θ [B, C, N, 1] ─ Expand/Tile ─┐
                                  Concat ─ Conv 1x1 ─ Relu ─ Reshape, Div, Mul ─ MatMul(·, g [B, M, C'])
    φ [B, C, 1, M] ─ Expand/Tile ─┘

Names of modules and attributes say nothing about what a block computes, so none is read.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from ...engines.files import Array

Size = int | ir.SymbolicDim


class NotExactError(Exception):
    """Why a block that looks like ours must stay as it is."""


@dataclass(frozen=True)
class Part:
    """One input of the Concat, as it was before it was repeated."""

    value: ir.Value
    is_query: bool


@dataclass(frozen=True)
class Candidate:
    conv: ir.Node
    parts: Sequence[Part]


@dataclass(frozen=True)
class Block:
    parts: Sequence[Part]
    w: Sequence[Array]  # the Conv's weights for each part
    bias: float
    scalings: Sequence[tuple[str, ir.Value]]  # "Div" or "Mul", and by which scalar
    product: ir.Node
    keys: Size


def same_sizes(first: Sequence[Size], second: Sequence[Size]) -> bool:
    """Two unknown sizes are not known to be equal."""
    return len(first) == len(second) and all(
        a == b and (isinstance(a, int) or a.value is not None) for a, b in zip(first, second, strict=True)
    )


def sizes(value: ir.Value | None) -> Sequence[Size]:
    return () if value is None or value.shape is None else value.shape.dims


def made_by(value: ir.Value | None, *op_types: str) -> ir.Node | None:
    node = value.producer() if value is not None else None
    return node if node is not None and _is(node, *op_types) else None


def _is(node: ir.Node, *op_types: str) -> bool:
    return node.domain == "" and node.op_type in op_types


def pointwise_weights(conv: ir.Node) -> tuple[Array, Array] | None:
    """Weights [out, in] and bias [out] in float64, if the Conv is a constant fp32 map of each position alone."""
    operands = [ir.convenience.get_const_tensor(each) for each in conv.inputs[1:] if each is not None]
    arrays = [tensor.numpy() for tensor in operands if tensor is not None]
    if len(arrays) != len(operands) or arrays[0].dtype != np.float32:
        return None
    kernel, attributes = arrays[0], conv.attributes
    if {*kernel.shape[2:], *attributes.get_ints("strides", []), attributes.get_int("group", 1)} != {1}:
        return None
    if any(attributes.get_ints("pads", [])):
        return None
    bias = arrays[1] if len(arrays) > 1 else np.zeros(len(kernel))
    return kernel.reshape(kernel.shape[:2]).astype(np.float64), bias.astype(np.float64)


def _before_repeats(value: ir.Value | None) -> ir.Value | None:
    """Back through each Expand and Tile whose only effect is to repeat axes of length 1."""
    while (node := made_by(value, "Expand", "Tile")) and len(sizes(node.inputs[0])) == len(sizes(value)):
        pairs = zip(sizes(node.inputs[0]), sizes(value), strict=True)
        if not all(before == 1 or same_sizes([before], [after]) for before, after in pairs):
            break
        value = node.inputs[0]
    return value


def candidates(graph: ir.Graph) -> Iterator[Candidate]:
    """Each Conv on a Concat of repeated tensors. `parts` is empty where shapes do not show the two sides."""
    for conv in list(graph):
        concat = made_by(conv.inputs[0], "Concat") if _is(conv, "Conv") else None
        if concat is None or sum(made_by(each, "Expand", "Tile") is not None for each in concat.inputs) < 2:
            continue
        yield Candidate(conv, _parts(concat))


def _parts(concat: ir.Node) -> list[Part]:
    pairs = sizes(concat.outputs[0])
    if len(pairs) != 4 or concat.attributes.get_int("axis") not in (1, -3):
        return []
    batch, _, queries, keys = pairs
    parts = []
    for repeated in concat.inputs:
        value = _before_repeats(repeated)
        if value is None or len(sizes(repeated)) != 4 or not isinstance(channels := sizes(repeated)[1], int):
            return []
        is_query = same_sizes(sizes(value), [batch, channels, queries, 1])
        if not is_query and not same_sizes(sizes(value), [batch, channels, 1, keys]):
            return []
        parts.append(Part(value, is_query))
    return parts if {part.is_query for part in parts} == {True, False} else []


def _only_reader(value: ir.Value | None) -> ir.Node:
    assert value is not None
    if len(value.uses()) != 1 or value.is_graph_output():
        raise NotExactError("its affinity map is also used elsewhere")
    return value.consumers()[0]


def _scalar_beside(node: ir.Node, value: ir.Value) -> ir.Value | None:
    """s, if the node is value / s, value · s or s · value."""
    left, right = node.inputs
    other = right if left is value else left if node.op_type == "Mul" else None
    is_scalar = other is not None and other.shape is not None and all(size == 1 for size in other.shape)
    return other if is_scalar else None


def prove(candidate: Candidate) -> Block:
    """The block, or `NotExactError` with the reason."""
    conv, parts = candidate.conv, candidate.parts
    if not parts:
        raise NotExactError("the graph's shapes do not show queries repeated along keys and keys along queries")
    batch, _, queries, keys = sizes(conv.inputs[0])
    weights = pointwise_weights(conv)
    if weights is None or len(weights[0]) != 1:
        raise NotExactError("its projection is not a constant fp32 1x1 convolution to one channel")
    _only_reader(conv.inputs[0])
    relu = _only_reader(conv.outputs[0])
    if not _is(relu, "Relu"):
        raise NotExactError(f"{relu.op_type} follows its projection, not Relu")

    # None of these reorders elements, so only the shape at the end matters.
    f, scalings = relu.outputs[0], []
    while not _is(node := _only_reader(f), "MatMul"):
        if _is(node, "Div", "Mul") and (scalar := _scalar_beside(node, f)) is not None:
            scalings.append((node.op_type, scalar))
        elif not _is(node, "Reshape", "Squeeze", "Unsqueeze", "Identity"):
            raise NotExactError(f"its affinity map goes through {node.op_type}")
        f = node.outputs[0]
    g = sizes(node.inputs[1])
    if node.inputs[0] is not f or not same_sizes(sizes(f), [batch, queries, keys]):
        raise NotExactError("its affinity map does not enter the product as batch x queries x keys")
    if len(g) != 3 or not same_sizes(g[:2], [batch, keys]):
        raise NotExactError("its values do not enter the product as batch x keys x channels")

    ends = np.cumsum([size for part in parts if isinstance(size := sizes(part.value)[1], int)])
    return Block(parts, np.split(weights[0][0], ends[:-1]), float(weights[1][0]), scalings, node, keys)
