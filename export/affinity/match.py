"""Find the non-local blocks of a graph by what they compute, working back from each product.

    y = Σ over keys of  f · g · (other factors),   f = ReLU(Σ query terms + Σ key terms)  or  f = θ · φ

The strides of each term show which axes it varies along. No names are read, and no order of ops is assumed.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

import onnx_ir as ir

from .linear import Contraction, broadcast, contraction, followed, moved, op_type, operands
from .rectifiers import rectified
from .sizes import ONE, ZERO, NotExactError, product
from .terms import Axis, Term, View, aligned, composed, merged

# Ops that keep each pair in its place. A block with one of them is recognised, to be listed as left.
_IN_PLACE = {
    "Abs", "Add", "Cast", "Celu", "Clip", "Div", "Dropout", "Elu", "Erf", "Exp", "Gelu", "HardSigmoid",
    "HardSwish", "LeakyRelu", "Log", "LogSoftmax", "Max", "Min", "Mish", "Mul", "Neg", "Pow", "PRelu", "Relu",
    "Selu", "Sigmoid", "Softmax", "Softplus", "Sqrt", "Sub", "Sum", "Tanh", "Trilu", "Where",
}  # fmt: skip
_MOST_STEPS = 100  # back from a product to its ReLU, and from there; a block takes about 15


@dataclass(frozen=True)
class Factor:
    term: Term
    divides: bool = False


@dataclass(frozen=True)
class Block:
    """Every view in it is of one space: the product's output, and then the axes that the product sums."""

    product: ir.Node
    keys: View  # varies along the keys alone
    factors: tuple[Factor, ...]
    pairs: tuple[ir.Value, ...] = ()  # the values that hold something for every pair
    terms: tuple[Term, ...] = ()
    queries: View = ()  # varies along the queries alone
    is_dot: bool = False  # the two terms multiply along their channels, and there is no ReLU
    obstacle: str | None = None

    def varies(self, term: Term, along: View) -> bool:
        return any(own.varies and other.varies for own, other in aligned(term.axes, along))

    def is_two_sided(self, term: Term) -> bool:
        return self.varies(term, self.queries) and self.varies(term, self.keys)

    def hindered(self, reason: str) -> "Block":
        return replace(self, obstacle=self.obstacle or reason)


@dataclass
class _Search:
    """From one factor of one product."""

    products: set[ir.Node]  # of the blocks found so far
    seen: set[ir.Value] = field(default_factory=set)

    def find(self, block: Block, f: Term) -> Block | None:
        """The block, if `f` is its affinity map."""
        node = f.source.producer()
        if node is None or node in self.products or f.source in self.seen or len(block.pairs) > _MOST_STEPS:
            return None
        self.seen.add(f.source)
        try:
            return next(filter(None, self._readings(block, f, node)), None)
        except NotExactError:
            return None

    def _readings(self, before: Block, f: Term, node: ir.Node) -> Iterator[Block | None]:
        block, kind = replace(before, pairs=(*before.pairs, f.source)), op_type(node)

        def operand(value: ir.Value) -> Term:
            return composed(f, broadcast(value, node))

        if move := moved(node):
            yield self.find(block, move(f))
            return
        if relu := rectified(node):
            yield _concatenation(replace(block, pairs=(*block.pairs, *relu[1])), operand(relu[0]))
        if kind in ("Mul", "Div"):
            left, right = map(operand, operands(node))
            yield self.find(replace(block, factors=(*block.factors, Factor(right, kind == "Div"))), left)
            if kind == "Mul":
                yield self.find(replace(block, factors=(*block.factors, Factor(left))), right)
        yield _dot(block, f, node)
        yield _concatenation(before.hindered("its affinity has no ReLU"), f)
        if kind in _IN_PLACE:
            for value in operands(node)[: 1 if kind == "Trilu" else None]:
                yield self.find(block.hindered(f"its affinity map goes through {kind}"), operand(value))


def _concatenation(block: Block, z: Term) -> Block | None:
    """The block, if `z` has a term for queries alone and one for keys alone."""
    if not _has_values(block):
        return None
    block = _with_queries(block, z)
    pairs, terms, pending, reason = list(block.pairs), [], [z], None
    while pending and len(pairs) < len(block.pairs) + _MOST_STEPS:
        term = pending.pop()
        weights = replace(term, axes=[replace(axis, stride=ZERO) for axis in term.axes])
        if block.varies(term, block.keys):  # an axis with weights of its own counts heads, not queries
            block = replace(block, queries=_without(block.queries, weights) or block.queries)
        if not block.is_two_sided(term):
            terms.append(term)
        elif block.varies(weights, block.queries) or block.varies(weights, block.keys):
            # So it is with every ordinary layer, and following those would multiply whole matrices.
            reason = reason or "its weights differ from pair to pair"
        else:
            try:
                pending += followed(term)
                pairs.append(term.source)
            except NotExactError as error:
                reason = reason or str(error)
    block = replace(block, pairs=tuple(pairs), terms=tuple(terms))
    if pending or not _has_both_sides(block):
        return None
    return block.hindered(reason) if reason else block


def _has_values(block: Block) -> bool:
    return any(block.varies(each.term, block.keys) and not each.term.is_constant for each in block.factors)


def _has_both_sides(block: Block) -> bool:
    computed = [term for term in block.terms if not term.is_constant]
    return all(any(block.varies(term, side) for term in computed) for side in (block.queries, block.keys))


def _without(queries: View, term: Term) -> list[Axis]:
    """The queries' axes along which `term` does not vary, or nothing if there is none."""
    fewer = [Axis(own.size) if other.varies else own for own, other in aligned(queries, term.axes)]
    return fewer if any(axis.varies for axis in fewer) else []


def _with_queries(block: Block, f: Term) -> Block:
    """Queries are what the map varies along and the values do not."""
    columns = aligned(f.axes, block.keys)
    queries = [Axis(own.size, ONE if own.varies and not key.varies else ZERO) for own, key in columns]
    for factor in block.factors:
        if block.varies(factor.term, block.keys):
            if fewer := _without(queries, factor.term):
                queries = fewer
            else:
                block = block.hindered("its affinity map is masked, or weighted pair by pair")
    return replace(block, queries=queries)


def _dot(block: Block, f: Term, node: ir.Node) -> Block | None:
    inner = _plain_contraction(node)
    if inner is None or not _has_values(block):
        return None
    sides = [composed(f, inner.summing(each)) for each in inner.factors]
    if op_type(node) == "ReduceSum" and (times := sides[0].source.producer()) and op_type(times) == "Mul":
        block = replace(block, pairs=(*block.pairs, sides[0].source))
        sides = [composed(sides[0], broadcast(value, times)) for value in operands(times)]
    # A side that repeats along the sum has lost that axis.
    if len(sides) != 2 or any(
        product(axis.size for axis in side.channels) != product(inner.summed) for side in sides
    ):
        return None
    block = replace(_with_queries(block, f), terms=tuple(sides), is_dot=True)
    return block if _has_both_sides(block) and not any(map(block.is_two_sided, block.terms)) else None


def _plain_contraction(node: ir.Node) -> Contraction | None:
    is_plain = node.op_type != "Gemm" or (
        len(operands(node)) == 2 and node.attributes.get_float("alpha", 1.0) == 1
    )
    return contraction(node) if is_plain else None


def _block_at(node: ir.Node, products: set[ir.Node]) -> Block | None:
    whole = _plain_contraction(node)
    if whole is None or any(each.is_constant for each in whole.factors):
        return None
    keys = [Axis(product(whole.kept)), Axis(product(whole.summed), ONE)]
    factors = [replace(each, axes=merged(each.axes)) for each in whole.factors]
    for f in factors:
        others = tuple(Factor(each) for each in factors if each is not f)
        if block := _Search(products).find(Block(node, keys, others), f):
            return block
    return None


def reads_shape(node: ir.Node) -> bool:
    return op_type(node) in ("Shape", "Size")


def _is_used_elsewhere(block: Block, fusing: Sequence[Block]) -> bool:
    inside = {node for each in fusing for node in (each.product, *(value.producer() for value in each.pairs))}
    read = {term.source for each in fusing for term in (*each.terms, *(factor.term for factor in each.factors))}
    return any(
        value.is_graph_output()
        or value in read
        or any(node not in inside and not reads_shape(node) for node in value.consumers())
        for value in block.pairs
    )


def find_blocks(graph: ir.Graph) -> list[Block]:
    """In the graph's order. One with an `obstacle` cannot be fused."""
    blocks: list[Block] = []
    for node in graph:
        with suppress(NotExactError):
            if block := _block_at(node, {each.product for each in blocks}):
                sources = (*block.pairs, *(term.source for term in block.terms))
                is_fp32 = all(value.dtype in (ir.DataType.FLOAT, ir.DataType.BOOL, None) for value in sources)
                blocks.append(block if is_fp32 else block.hindered("it does not compute in float32"))
    # Blocks can share a map, so one that stays can keep another.
    while True:
        fusing = [block for block in blocks if not block.obstacle]
        kept = {block.product for block in fusing if _is_used_elsewhere(block, fusing)}
        if not kept:
            return blocks
        reason = "its affinity map is also used elsewhere"
        blocks = [block.hindered(reason) if block.product in kept else block for block in blocks]
