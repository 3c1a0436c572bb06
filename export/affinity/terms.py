"""Tensors as strided views of other tensors. A reshape changes no view, and a repeat is a stride of zero."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import onnx_ir as ir
from numpy.lib.stride_tricks import as_strided

from ...engines.files import Array
from .sizes import ONE, UNKNOWN_SHAPES, ZERO, NotExactError, Size

MOST_WEIGHTS = 1 << 26


@dataclass(frozen=True)
class Axis:
    """One step along it moves `stride` elements in the flat source, and `weight_stride` in the flat weights."""

    size: Size
    stride: Size = ZERO
    weight_stride: Size = ZERO

    @property
    def varies(self) -> bool:
        return bool(self.stride or self.weight_stride)

    def outer(self, size: Size, inner: Size) -> "Axis":
        """The axis of `size` whose every step is `inner` steps of this one."""
        return Axis(size, self.stride * inner, self.weight_stride * inner)


View = Sequence[Axis]  # outermost first


@dataclass(frozen=True)
class Scaling:
    by: ir.Value
    divides: bool = False


@dataclass(frozen=True, eq=False)
class Term:
    """The tensor Σ over `channels` of weights · source, laid out along `axes`, times its scalar `scalings`."""

    source: ir.Value
    axes: View
    channels: View = ()
    weights: Array = field(default_factory=lambda: np.ones(1))
    scalings: tuple[Scaling, ...] = ()

    @property
    def is_constant(self) -> bool:
        return ir.convenience.get_const_tensor(self.source) is not None

    def weights_along(self, axes: View) -> Array:
        steps = [axis.weight_stride.fixed * self.weights.itemsize for axis in axes]
        return as_strided(self.weights, [axis.size.fixed for axis in axes], steps, writeable=False)


def contiguous(shape: Sequence[Size]) -> list[Axis]:
    axes, stride = [], ONE
    for size in reversed(shape):
        axes.append(Axis(size, stride))
        stride *= size
    return axes[::-1]


def merged(view: View) -> list[Axis]:
    """The same view with the fewest axes."""
    axes: list[Axis] = []
    for axis in view:
        if axes and axes[-1] == axis.outer(axes[-1].size, axis.size):
            axes[-1] = replace(axis, size=axes[-1].size * axis.size)
        elif axis.size != ONE:
            axes.append(axis)
    return axes


def aligned(*views: View) -> list[tuple[Axis, ...]]:
    """Views of one tensor, split until they have the same axes. Each tuple is one axis, as each view has it."""
    stacks = [[axis for axis in view if axis.size != ONE] for view in views]
    columns = []
    while all(stacks):
        last = [stack.pop() for stack in stacks]
        size = next((each.size for each in last if all(axis.size.over(each.size) for axis in last)), None)
        if size is None:
            raise NotExactError("a reshape in it mixes axes, or the graph does not show that they are equal")
        columns.append(tuple(replace(axis, size=size) for axis in last))
        for stack, axis in zip(stacks, last, strict=True):
            if (rest := axis.size.over(size)) and rest != ONE:
                stack.append(axis.outer(rest, size))
    if any(stacks):
        raise NotExactError(UNKNOWN_SHAPES)
    return columns[::-1]


def source_order(view: View) -> list[int]:
    """The axes that move in the source, in the order in which the source stores them."""
    left = {axis.stride: index for index, axis in enumerate(view) if axis.stride and axis.size != ONE}
    order, stride = [], ONE
    while stride in left:
        order.append(left.pop(stride))
        stride *= view[order[-1]].size
    if left:
        raise NotExactError(UNKNOWN_SHAPES)
    return order[::-1]


def _pieces(view: View, inner: View) -> list[list[tuple[Axis, Axis]]]:
    """Each axis of a view of some tensor, split to match `inner`, which lays out that tensor's elements."""
    order = source_order(view)
    pieces = [[] if axis.stride else [(axis, Axis(axis.size))] for axis in view]
    columns = iter(aligned([view[index] for index in order], inner))
    for index in order:
        covered = ONE
        while covered != view[index].size:
            outer_piece, inner_piece = next(columns)
            pieces[index].append((outer_piece, inner_piece))
            covered *= outer_piece.size
    return pieces


def composed(outer: Term, inner: Term) -> Term:
    """`outer`, given that its source is `inner`."""
    pieces = _pieces([*outer.axes, *outer.channels], merged(inner.axes))
    kept = [piece for each in pieces[: len(outer.axes)] for piece in each]
    summed = [piece for each in pieces[len(outer.axes) :] for piece in each]
    summed += [(Axis(axis.size), axis) for axis in inner.channels]
    everything = [*kept, *summed]
    weighted = [index for index, (one, other) in enumerate(everything) if one.weight_stride or other.weight_stride]
    # The sum along an axis that repeats the new source is taken now, in the weights.
    vanishing = [index for index in range(len(kept), len(everything)) if not everything[index][1].stride]
    labels = sorted({*weighted, *vanishing})
    remaining = [index for index in weighted if index not in vanishing]
    shape = [everything[index][0].size for index in remaining]
    if math.prod(size.fixed for size in shape) > MOST_WEIGHTS:
        raise NotExactError("its projection has too many weights to fold")
    operands = (
        term.weights_along([everything[index][side] for index in labels])
        for side, term in enumerate((outer, inner))
    )
    letters = range(len(labels))
    weights = np.einsum(
        next(operands),
        letters,
        next(operands),
        letters,
        [labels.index(index) for index in remaining],
        dtype=np.float64,
    )
    steps = {index: axis.stride for index, axis in zip(remaining, contiguous(shape), strict=True)}
    axes = [Axis(axis.size, axis.stride, steps.get(index, ZERO)) for index, (_, axis) in enumerate(everything)]
    channels = [axis for axis in axes[len(kept) :] if axis.stride]
    return Term(
        inner.source, merged(axes[: len(kept)]), merged(channels), weights.ravel(), outer.scalings + inner.scalings
    )
