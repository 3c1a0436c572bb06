"""A proved block as one fused node: its operands, made from the block's terms, and its result, laid out again."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import onnx_ir as ir

from ...plugins import CONCAT_AFFINITY, DOT_AFFINITY
from ..graphs import FLOAT, STAYS_FP32, call_fused, weight
from .graph import concat_affinity, dot_affinity
from .layout import Layout
from .match import Block, Factor
from .sizes import Size, product, shape_of
from .terms import Axis, Term, View, aligned, contiguous, source_order

_NEVER_SEEN = -1e25


@dataclass(frozen=True)
class Space:
    """A block with all its views split alike, and the indices of the axes that play each part."""

    block: Block
    sizes: Sequence[Size]
    batch: list[int]
    queries: list[int]
    keys: list[int]
    channels: list[int]

    @classmethod
    def of(cls, block: Block) -> "Space":
        terms = [*block.terms, *(factor.term for factor in block.factors)]
        keys, queries, *views = zip(
            *aligned(block.keys, block.queries, *(term.axes for term in terms)), strict=True
        )
        terms = [replace(term, axes=view) for term, view in zip(terms, views, strict=True)]
        own, others = terms[: len(block.terms)], terms[len(block.terms) :]
        factors = tuple(Factor(term, factor.divides) for term, factor in zip(others, block.factors, strict=True))
        space = cls(
            replace(block, terms=tuple(own), factors=factors), [axis.size for axis in keys], [], [], [], []
        )
        for index in range(len(keys)):
            rest = space.batch if any(term.axes[index].varies for term in own) else space.channels
            (space.keys if keys[index].varies else space.queries if queries[index].varies else rest).append(index)
        return space

    def length(self, part: Sequence[int]) -> Size:
        return product(self.sizes[index] for index in part)

    def is_of_keys(self, term: Term) -> bool:
        return any(term.axes[index].varies for index in self.keys)


def _grouped(view: View, *parts: Sequence[int]) -> list[View]:
    return [[view[index] for index in part] for part in parts]


def _stored_as(view: View, order: Sequence[int]) -> list[Axis]:
    """The same axes, of a new tensor that holds those in `order` and repeats along the rest."""
    stored = dict(zip(order, contiguous([view[index].size for index in order]), strict=True))
    return [stored.get(index, Axis(axis.size)) for index, axis in enumerate(view)]


def _projected(layout: Layout, term: Term, name: str) -> tuple[ir.Value, View]:
    """The term's sum over its channels, by one product that needs no transpose, and the view of that."""
    op, view = layout.op, [*term.axes, *term.channels]
    order = source_order(view)
    channels = [index for index in order if index >= len(term.axes)]
    rows = [index for index, axis in enumerate(term.axes) if axis.weight_stride and not axis.stride]
    shared = [index for index in order if index not in channels and view[index].weight_stride]
    free = [index for index in order if index not in channels and index not in shared]
    outer = [index for index in free if not channels or order.index(index) < order.index(channels[0])]
    inner = [index for index in free if index not in outer]

    def lengths(*parts: Sequence[int]) -> list[int]:
        return [product(view[index].size for index in part).fixed for part in parts]

    weights = term.weights_along([view[index] for index in (*shared, *rows, *channels)])
    weights = weights.reshape(lengths(shared, rows, channels))
    result: Any = term.source
    if shared:
        result = op.MatMul(
            weight(op, name, weights), layout.arranged(result, _grouped(view, outer, shared, channels, inner))
        )
    elif inner:
        result = op.MatMul(
            weight(op, name, weights[0]), layout.arranged(result, _grouped(view, outer, channels, inner))
        )
    elif weights.size > 1 or weights.item() != 1:
        result = op.MatMul(
            layout.arranged(result, _grouped(view, outer, channels)), weight(op, name, weights[0].T)
        )
    if result is not term.source:
        result.producer().meta[STAYS_FP32] = True
    for scaling in term.scalings:
        result = (op.Div if scaling.divides else op.Mul)(result, op.Squeeze(scaling.by))
    return result, _stored_as(term.axes, [*outer, *shared, *rows, *inner])


def _sum(layout: Layout, terms: Sequence[Term], parts: Sequence[Sequence[int]], name: str) -> Any:
    # Constants first, so that a runtime adds them up once.
    terms = sorted(terms, key=lambda term: not term.is_constant)
    addends = []
    for index, term in enumerate(terms):
        value, view = _projected(layout, term, f"{name}{index}")
        addends.append(layout.arranged(value, _grouped(view, *parts), stretch=term is terms[-1]))
    return reduce(layout.op.Add, addends)


def _times(layout: Layout, value: Any, factors: Sequence[Factor], parts: Sequence[Sequence[int]]) -> Any:
    for factor in factors:
        other = layout.arranged(factor.term.source, _grouped(factor.term.axes, *parts), stretch=False)
        value = (layout.op.Div if factor.divides else layout.op.Mul)(value, other)
    return value


def _values(layout: Layout, space: Space, factors: Sequence[Factor]) -> Any:
    parts = space.batch, space.keys, space.channels
    first, *others = sorted(factors, key=lambda factor: factor.divides)
    g = layout.arranged(first.term.source, _grouped(first.term.axes, *parts))
    return _times(layout, layout.op.Reciprocal(g) if first.divides else g, others, parts)


def _divisor(layout: Layout, space: Space, scalars: Sequence[Factor], name: str) -> Any:
    op, divisor = layout.op, weight(layout.op, f"{name}.one", 1.0)
    if space.block.product.op_type == "ReduceMean":
        divisor = op.Cast(op.Squeeze(layout.shape([space.length(space.keys)])), to=FLOAT)
    for factor in scalars:
        divisor = (op.Mul if factor.divides else op.Div)(divisor, op.Squeeze(factor.term.source))
    return divisor


def fused_product(model: ir.Model, layout: Layout, space: Space, name: str) -> ir.Value:
    """What takes the place of the output of the block's product."""
    block, batch, queries, keys = space.block, space.batch, space.queries, space.keys
    scalars = [each for each in block.factors if not any(axis.varies for axis in each.term.axes)]
    of_keys = [each for each in block.factors if space.is_of_keys(each.term)]
    of_queries = [each for each in block.factors if each not in (*scalars, *of_keys)]
    sides = [
        ([term for term in block.terms if space.is_of_keys(term) == (part is keys)], (batch, part))
        for part in (queries, keys)
    ]
    if block.is_dot:
        first, second = (
            layout.arranged(term.source, [*_grouped(term.axes, *parts), term.channels]) for (term,), parts in sides
        )
    else:
        first, second = (_sum(layout, *side, f"{name}.{letter}") for side, letter in zip(sides, "ab", strict=True))
        # A key masked with -inf is one that no query sees, and must not count as a fault.
        second = layout.op.Where(layout.op.Less(second, _NEVER_SEEN), _NEVER_SEEN, second)
    contract, body = (DOT_AFFINITY, dot_affinity) if block.is_dot else (CONCAT_AFFINITY, concat_affinity)
    g, divisor = _values(layout, space, of_keys), _divisor(layout, space, scalars, name)
    y = call_fused(model, layout.op, contract, body, first, second, g, divisor)
    y = _times(layout, y, of_queries, (batch, queries, space.channels))

    stored = _stored_as([Axis(size) for size in space.sizes], [*batch, *queries, *space.channels])
    kept = [axis for index, axis in enumerate(stored) if index not in keys]
    result: ir.Value = layout.reshaped(layout.ordered(y, kept), shape_of(block.product.outputs[0]))
    return result
