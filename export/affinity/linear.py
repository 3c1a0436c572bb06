"""One node's output as terms of its inputs, wherever the node moves, repeats or linearly mixes them."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from ...engines.files import Array
from .sizes import ONE, UNKNOWN_SHAPES, NotExactError, Size, elements, product, shape_of
from .terms import MOST_WEIGHTS, Axis, Scaling, Term, View, composed, contiguous

Labels = Sequence[Hashable]


def op_type(node: ir.Node) -> str:
    return f"{node.domain}.{node.op_type}" if node.domain else node.op_type


def operands(node: ir.Node) -> list[ir.Value]:
    return [value for value in node.inputs if value is not None]


def constant(value: ir.Value) -> Array | None:
    tensor = ir.convenience.get_const_tensor(value)
    return None if tensor is None else tensor.numpy()


def uniform(value: ir.Value | None) -> float | None:
    """The number in every element, as `zeros_like` and `ones_like` have one at any shape."""
    while value is not None and (array := constant(value)) is None and (node := value.producer()):
        if op_type(node) == "ConstantOfShape":
            fill = node.attributes.get_tensor("value")
            return 0.0 if fill is None else float(fill.numpy().item())
        value = (
            node.inputs[0] if op_type(node) in ("Expand", "Reshape", "Tile", "Transpose", "Unsqueeze") else None
        )
    if value is None or array is None or not array.size or array.min() != array.max():
        return None
    return float(array.flat[0])


def _stretched(axis: Axis, size: Size) -> Axis:
    if axis.size not in (ONE, size):
        raise NotExactError(UNKNOWN_SHAPES)
    return axis if axis.size == size else Axis(size)


def broadcast(value: ir.Value, node: ir.Node) -> Term:
    """`value`, stretched to the node's output."""
    shape = shape_of(node.outputs[0])
    own = contiguous([ONE] * (len(shape) - len(shape_of(value))) + shape_of(value))
    return Term(value, [_stretched(axis, size) for axis, size in zip(own, shape, strict=True)])


def moved(node: ir.Node) -> Callable[[Term], Term] | None:
    """Follows a term back through the node, if that only rearranges or repeats its first input."""
    kind, source = op_type(node), node.inputs[0] if node.inputs else None
    if source is None:
        return None
    if (
        kind in ("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity")
        or (kind in ("Cast", "CastLike") and source.dtype == node.outputs[0].dtype == ir.DataType.FLOAT)
        or (kind == "Concat" and len(node.inputs) == 1)
        or (kind in ("Gather", "Slice", "ReduceSum", "ReduceMean") and _keeps_every_element(node))
    ):
        return lambda term: replace(term, source=source)
    if kind not in ("Transpose", "Expand", "Tile", "Gather"):
        return None
    axes = contiguous(shape_of(source))
    if kind == "Transpose":
        axes = [axes[index] for index in node.attributes.get_ints("perm") or range(len(axes))[::-1]]
    elif kind == "Expand":
        axes = list(broadcast(source, node).axes)
    elif kind == "Tile":
        copies = [size.over(axis.size) for axis, size in zip(axes, shape_of(node.outputs[0]), strict=True)]
        if not all(copies):
            raise NotExactError(UNKNOWN_SHAPES)
        axes = [each for axis, count in zip(axes, copies, strict=True) if count for each in (Axis(count), axis)]
    else:
        along = node.attributes.get_int("axis", 0) % len(axes)
        if (picked := _repeating_gather(axes[along], node)) is None:
            return None
        axes[along : along + 1] = picked
    return lambda term: composed(term, Term(source, axes))


def _keeps_every_element(node: ir.Node) -> bool:
    source, *others = operands(node)
    if elements(source) != elements(node.outputs[0]):
        return False
    if node.op_type == "Gather":
        return shape_of(source)[node.attributes.get_int("axis", 0)] == ONE
    if node.op_type == "Slice" and len(others) == 4:
        return (steps := constant(others[3])) is not None and bool((steps == 1).all())
    return True


def _repeating_gather(axis: Axis, node: ir.Node) -> View | None:
    """`repeat_interleave`, and indexing that tiles."""
    indices = operands(node)[1]
    if axis.size == ONE:
        return [Axis(elements(indices))]
    if (order := constant(indices)) is None or not (copies := Size(order.size).over(axis.size)):
        return None
    each = np.arange(axis.size.fixed)
    if np.array_equal(order.ravel(), np.repeat(each, copies.fixed)):
        return [axis, Axis(copies)]
    return [Axis(copies), axis] if np.array_equal(order.ravel(), np.tile(each, copies.fixed)) else None


@dataclass(frozen=True)
class Contraction:
    """The product of `factors`, summed. Each is laid out along the axes `kept` and then the axes `summed`."""

    factors: Sequence[Term]
    kept: Sequence[Size]
    summed: Sequence[Size]

    def summing(self, factor: Term) -> Term:
        return Term(factor.source, factor.axes[: len(self.kept)], factor.axes[len(self.kept) :])


def _einsum(inputs: Sequence[tuple[ir.Value, Sequence[Size], Labels]], output: Labels) -> Contraction:
    sizes: dict[Hashable, Size] = dict.fromkeys(output, ONE)
    for _, shape, labels in inputs:
        if len(set(labels)) != len(shape):
            raise NotExactError("an Einsum in it takes a diagonal")
        sizes |= {label: size for label, size in zip(labels, shape, strict=True) if sizes.get(label, ONE) == ONE}
    factors = []
    for value, shape, labels in inputs:
        own = dict(zip(labels, contiguous(shape), strict=True))
        factors.append(Term(value, [_stretched(own.get(label, Axis(ONE)), sizes[label]) for label in sizes]))
    lengths = list(sizes.values())
    return Contraction(factors, lengths[: len(output)], lengths[len(output) :])


def _spelled(letters: str, rank: int) -> list[Hashable]:
    """Axes under an ellipsis are numbered from the right, as they broadcast."""
    before, ellipsis, after = letters.partition("...")
    return [*before, *(range(len(before + after) - rank, 0) if ellipsis else ()), *after]


def _equation(node: ir.Node, ranks: Sequence[int]) -> tuple[list[Labels], Labels]:
    if node.op_type.startswith("Reduce"):
        given = constant(operands(node)[1]) if len(operands(node)) > 1 else np.zeros(0, int)
        if given is None or (not given.size and node.attributes.get_int("noop_with_empty_axes")):
            raise NotExactError("a sum in it has no constant axes")
        summed = given % ranks[0] if given.size else range(ranks[0])
        return [range(ranks[0])], [axis for axis in range(ranks[0]) if axis not in summed]
    if node.op_type == "Einsum":
        equation = node.attributes.get_string("equation", "").replace(" ", "")
    elif node.op_type == "Gemm":
        flipped = [node.attributes.get_int(name, 0) for name in ("transA", "transB")]
        equation = f"{'ki' if flipped[0] else 'ik'},{'jk' if flipped[1] else 'kj'}->ij"
    else:
        rows, columns = ("i" if ranks[0] > 1 else ""), ("j" if ranks[1] > 1 else "")
        equation = f"...{rows}k,...k{columns}->...{rows}{columns}"
    left, arrow, right = equation.partition("->")
    inputs: list[Labels] = [_spelled(each, rank) for each, rank in zip(left.split(","), ranks, strict=True)]
    if not arrow:
        right = "..." + "".join(sorted(each for each in left if each.isalpha() and left.count(each) == 1))
    stacked = {label for labels in inputs for label in labels if isinstance(label, int)}
    return inputs, _spelled(right, len(stacked) + len(right.replace("...", "")))


def contraction(node: ir.Node) -> Contraction | None:
    """Without what a Gemm adds and scales by, and what a mean divides by."""
    count = {"MatMul": 2, "Gemm": 2, "Einsum": len(node.inputs), "ReduceSum": 1, "ReduceMean": 1}.get(
        op_type(node)
    )
    if count is None:
        return None
    values = operands(node)[:count]
    shapes = [shape_of(value) for value in values]
    inputs, output = _equation(node, [len(shape) for shape in shapes])
    return _einsum(list(zip(values, shapes, inputs, strict=True)), output)


def _weighted(data: Term, weights: View, array: Array) -> Term:
    """`weights` lays `array` out along the axes of `data` and then its channels."""
    pairs = zip([*data.axes, *data.channels], weights, strict=True)
    axes = [replace(axis, weight_stride=weight.stride) for axis, weight in pairs if axis.size != ONE]
    kept = sum(axis.size != ONE for axis in data.axes)
    return Term(data.source, axes[:kept], axes[kept:], np.ascontiguousarray(array).ravel())


def _with_constant(whole: Contraction) -> Term:
    for data, weights in (whole.factors, whole.factors[::-1]) if len(whole.factors) == 2 else ():
        if (array := constant(weights.source)) is not None:
            return _weighted(whole.summing(data), weights.axes, array)
    raise NotExactError("its projection's weights are not constant")


def _times(term: Term, factor: float) -> Term:
    return term if factor == 1 else replace(term, weights=term.weights.astype(np.float64) * factor)


def _convolution(node: ir.Node) -> list[Term]:
    x, kernel, *bias = operands(node)
    if {*shape_of(kernel)[2:], *map(Size, node.attributes.get_ints("strides", [1]))} != {ONE} or any(
        node.attributes.get_ints("pads", [])
    ):
        raise NotExactError("its projection is a convolution that is wider than 1x1, strided or padded")
    batch, _, *space = shape_of(x)
    groups, positions = Size(node.attributes.get_int("group", 1)), product(space)
    outputs, inputs = Size(shape_of(kernel)[0].fixed // groups.fixed), shape_of(kernel)[1]
    whole = _einsum(
        [(x, [batch, groups, inputs, positions], "bgip"), (kernel, [groups, outputs, inputs], "goi")], "bgop"
    )
    spread = [Axis(batch), Axis(groups * outputs, ONE), Axis(positions)]
    return [_with_constant(whole), *(Term(each, spread) for each in bias)]


def _normalisation(node: ir.Node) -> list[Term]:
    x, gain, bias, mean, variance = operands(node)
    gains, variances = constant(gain), constant(variance)
    if gains is None or variances is None or node.attributes.get_int("training_mode"):
        raise NotExactError("its pairs are normalised by computed statistics")
    scale = gains / np.sqrt(variances.astype(np.float64) + node.attributes.get_float("epsilon", 1e-5))
    batch, channels, *space = shape_of(x)
    spread = [Axis(batch), Axis(channels, ONE), Axis(product(space))]
    whole = Term(x, contiguous([axis.size for axis in spread]))
    return [_weighted(whole, spread, scale), _weighted(Term(mean, spread), spread, -scale), Term(bias, spread)]


def _concatenation(node: ir.Node) -> list[Term]:
    """Each part is its input times some columns of the identity matrix."""
    along, shape = node.attributes.get_int("axis", 0), shape_of(node.outputs[0])
    along %= len(shape)
    terms, start, total = [], 0, shape[along].fixed
    for value in operands(node):
        own = contiguous(shape_of(value))
        part, length = own[along], own[along].size.fixed
        if total * length > MOST_WEIGHTS:
            raise NotExactError("it concatenates more channels than can be folded")
        own[along] = Axis(shape[along], weight_stride=part.size)
        if [axis.size for axis in own] != shape:
            raise NotExactError(UNKNOWN_SHAPES)
        placed = np.eye(total, length, -start, np.float32).ravel()
        terms.append(Term(value, own, [replace(part, weight_stride=ONE)] if length > 1 else [], placed))
        start += length
    return terms


def _scaled(node: ir.Node) -> Term:
    left, right = operands(node)
    divides = node.op_type == "Div"
    for data, factor in [(left, right)] if divides else [(left, right), (right, left)]:
        if (number := uniform(factor)) and np.isfinite(number):
            return _times(broadcast(data, node), 1 / number if divides else number)
        if (array := constant(factor)) is not None:
            with np.errstate(divide="ignore"):
                array = 1 / array.astype(np.float64) if divides else array
            return _weighted(broadcast(data, node), broadcast(factor, node).axes, array)
        if elements(factor) == ONE:
            return replace(broadcast(data, node), scalings=(Scaling(factor, divides),))
    raise NotExactError("its pairs are multiplied by computed values before the ReLU")


def summands(node: ir.Node) -> list[Term]:
    """Terms that add up to the output of a node that is not `moved`."""
    kind, inputs = op_type(node), operands(node)
    if kind in ("Add", "Sum"):
        return [broadcast(value, node) for value in inputs]
    if kind in ("Sub", "Neg"):
        return [*(broadcast(value, node) for value in inputs[:-1]), _times(broadcast(inputs[-1], node), -1)]
    if kind in ("Mul", "Div"):
        return [_scaled(node)]
    if kind == "Conv":
        return _convolution(node)
    if kind == "BatchNormalization":
        return _normalisation(node)
    if kind == "Concat":
        return _concatenation(node)
    if (whole := contraction(node)) is None:
        raise NotExactError(f"its pairs go through {kind}, where only a projection and a ReLU can be fused")
    if len(whole.factors) == 1:
        mean = 1 / product(whole.summed).fixed if kind == "ReduceMean" else 1
        return [_times(whole.summing(whole.factors[0]), mean)]
    alpha, beta = (node.attributes.get_float(name, 1.0) for name in ("alpha", "beta"))
    added = inputs[2:] if kind == "Gemm" else []
    return [_times(_with_constant(whole), alpha), *(_times(broadcast(value, node), beta) for value in added)]


def followed(term: Term) -> list[Term]:
    """`term` as a sum of terms of the inputs of the node that made its source."""
    node = term.source.producer()
    if uniform(term.source) == 0:
        return []
    if node is None or term.is_constant:
        raise NotExactError("a value for each pair is added to its affinity")
    if move := moved(node):
        return [move(term)]
    return [composed(term, inner) for inner in summands(node)]
