"""Nodes that bring a term's source into a wanted layout, at whatever shape the graph runs."""

from collections.abc import Container, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any

import onnx_ir as ir
from onnxscript import OpBuilder

from ..graphs import size as length_of
from .linear import op_type, operands
from .sizes import ONE, UNKNOWN_SHAPES, ZERO, NotExactError, Size, product, shape_of
from .terms import View, merged, source_order


class Layout:
    """For nodes that replace `node`. Lengths are read from earlier values that are not `leaving` the graph."""

    def __init__(self, op: OpBuilder, node: ir.Node, leaving: Container[ir.Value]) -> None:
        self.op = op
        self._axes: dict[tuple[str, ...], tuple[ir.Value, int, int]] = {}
        assert node.graph is not None
        values = list(node.graph.inputs)
        for earlier in node.graph:
            if earlier is node:
                break
            values += earlier.outputs
        for value in values:
            if value not in leaving and value.shape and value.shape.is_dynamic() and 0 not in value.shape.dims:
                for axis, size in enumerate(shape_of(value)):
                    if size.symbols:
                        self._axes.setdefault(size.symbols, (value, axis, size.number))

    def _factors(self, size: Size) -> list[tuple[ir.Value, int, int]] | None:
        if not size.symbols:
            return []
        for symbols, axis in self._axes.items():
            if (rest := size.over(Size(1, symbols))) and (others := self._factors(rest)) is not None:
                return [axis, *others]
        return None

    def _length(self, size: Size) -> Any:
        if (factors := self._factors(size)) is None:
            raise NotExactError(UNKNOWN_SHAPES)
        lengths = [self.op.Constant(value_ints=[size.number])] if size.number > 1 or not factors else []
        for value, axis, multiple in factors:
            length = length_of(self.op, value, axis)
            lengths.append(length if multiple == 1 else self.op.Div(length, multiple))
        return reduce(self.op.Mul, lengths)

    def shape(self, sizes: Sequence[Size]) -> Any:
        if not any(size.symbols for size in sizes):
            return self.op.Constant(value=ir.tensor([size.number for size in sizes], ir.DataType.INT64))
        return self.op.Concat(*map(self._length, sizes), axis=0)

    def reshaped(self, value: ir.Value, sizes: Sequence[Size]) -> Any:
        while (node := value.producer()) and op_type(node) == "Reshape":
            value = operands(node)[0]
        return self.op.Reshape(value, self.shape(sizes))

    def ordered(self, source: ir.Value, view: View) -> Any:
        """The elements of a view, in any shape."""
        axes = merged([replace(axis, weight_stride=ZERO) for axis in view])
        order = source_order(axes)
        if order != sorted(order):
            source = self.reshaped(source, [axes[index].size for index in order])
            source = self.op.Transpose(source, perm=[order.index(index) for index in sorted(order)])
        if len(order) < len(axes):
            source = self.reshaped(source, [axis.size if axis.stride else ONE for axis in axes])
            source = self.op.Expand(source, self.shape([axis.size for axis in axes]))
        return source

    def arranged(self, source: ir.Value, groups: Sequence[View], *, stretch: bool = True) -> Any:
        """`source` with one axis for each group. Unless `stretch`, a group that only repeats gets length 1."""
        groups = [group if stretch or any(axis.stride for axis in group) else [] for group in groups]
        ordered = self.ordered(source, [axis for group in groups for axis in group])
        return self.reshaped(ordered, [product(axis.size for axis in group) for group in groups])
