"""The body of `GreedyNMS`.

ONNX's NonMaxSuppression knows only plain IoU, and TensorRT-RTX cannot build it. Here a matrix says which
candidate would suppress which, and is applied until the kept set stops changing (Cluster-NMS, Zheng et al.,
arXiv:2005.03572). That fixed point is the greedy result.
"""

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir
from onnxscript import OpBuilder

from ..graphs import BOOL, FLOAT, INT32, INT64, TOPK_LIMIT, arange, size, subgraph

SLOTS = TOPK_LIMIT
# The matrix is quadratic, and TensorRT-RTX has no shapes that depend on data. So the graph holds a few
# fixed sizes and takes the smallest that fits the frame's candidates.
_TIERS = (64, 256, 1024, SLOTS)
# Sweeps in one round. They settle any chain of suppressions this long, so a second round is rare.
_SWEEPS = 6


def greedy_nms(
    op: OpBuilder,
    boxes: ir.Value,
    scores: ir.Value,
    score_threshold: ir.Value,
    iou_threshold: ir.Value,
    penalty: ir.Value,
    beta: ir.Value,
) -> Any:
    above = op.Cast(op.Greater(scores, score_threshold), to=FLOAT)
    per_box = op.ReduceSum(above, [2], keepdims=0)
    candidates = op.Cast(op.ReduceSum(per_box, [1], keepdims=0), to=INT32)
    most = op.ReduceMax(candidates, keepdims=0)

    def sweep(op: OpBuilder, dropped: ir.Value, tier: int) -> Any:
        box, score, class_id = _best_candidates(op, boxes, scores, per_box, tier)
        length = size(op, score, 1)
        rank = arange(op, length)
        same_class = op.Equal(op.Unsqueeze(class_id, [2]), op.Unsqueeze(class_id, [1]))
        rivals = op.And(same_class, op.Less(op.Unsqueeze(rank, [1]), rank))
        too_close = op.Greater(_overlap(op, box, penalty, beta), iou_threshold)
        suppresses = op.Cast(op.And(rivals, too_close), to=FLOAT)

        everyone = op.Unsqueeze(op.Cast(op.Greater(score, score_threshold), to=FLOAT), [1])
        keep = op.Sub(everyone, op.Slice(dropped, [0], length, [2]))
        for _ in range(_SWEEPS):
            before, keep = keep, op.Relu(op.Sub(everyone, op.MatMul(keep, suppresses)))
        changed = op.Greater(op.ReduceMax(op.Abs(op.Sub(keep, before)), keepdims=0), 0.0)
        dropped = _to_slots(op, op.Sub(everyone, keep), 2)
        return changed, dropped, *_kept_first(op, op.Squeeze(keep, [1]), box, score, class_id)

    def smallest_that_fits(op: OpBuilder, dropped: ir.Value, tiers: Sequence[int]) -> Any:
        tier, *larger = tiers
        if not larger:
            return sweep(op, dropped, tier)
        fits = subgraph(op, f"up_to_{tier}", lambda op: sweep(op, dropped, tier), [], 6)
        rest = subgraph(op, f"over_{tier}", lambda op: smallest_that_fits(op, dropped, larger), [], 6)
        return op.If(op.LessOrEqual(most, tier), then_branch=fits, else_branch=rest, _outputs=6)

    # The If is in the Loop because TensorRT-RTX fails on a Loop in an If.
    batch = size(op, scores, 0)
    carried = {"dropped": (FLOAT, [1, SLOTS]), "box": (FLOAT, [SLOTS, 4]), "score": (FLOAT, [SLOTS])}
    carried |= {"class_id": (INT32, [SLOTS]), "kept": (INT32, [])}
    state = [ir.val("round", INT64, ()), ir.val("changed", BOOL, ())]
    state += [ir.val(name, dtype, (None, *shape)) for name, (dtype, shape) in carried.items()]
    zeros = [
        op.Expand(op.Cast(0.0, to=dtype), op.Concat(batch, shape, axis=0) if shape else batch)
        for dtype, shape in carried.values()
    ]
    body = subgraph(op, "round", lambda op, *state: smallest_that_fits(op, state[2], _TIERS), state, 6)
    _, *results = op.Loop(SLOTS, True, *zeros, body=body, _outputs=5)
    return *results, candidates


def _to_slots(op: OpBuilder, value: ir.Value, axis: int) -> Any:
    return op.Pad(value, op.Concat([0], op.Sub([SLOTS], size(op, value, axis)), axis=0), None, [axis])


def _take(op: OpBuilder, rows: ir.Value, index: ir.Value) -> Any:
    """rows[batch, index[batch, k], :]"""
    return op.GatherND(rows, op.Unsqueeze(index, [2]), batch_dims=1)


def _best_candidates(op: OpBuilder, boxes: ir.Value, scores: ir.Value, per_box: ir.Value, tier: int) -> Any:
    """The candidates, best first, filled up to `tier` with scores below the threshold."""
    # No more boxes than candidates hold a candidate, so the other boxes need not be sorted.
    _, busy = op.TopK(per_box, op.Min(size(op, per_box, 1), [tier]), axis=1, _outputs=2)
    pairs = op.Flatten(_take(op, scores, busy), axis=1)
    score, pair = op.TopK(pairs, op.Min(size(op, pairs, 1), [tier]), axis=1, _outputs=2)
    classes = size(op, scores, 2)
    among_busy = op.Div(pair, classes)
    class_id = op.Cast(op.Sub(pair, op.Mul(among_busy, classes)), to=INT32)
    return _take(op, boxes, op.GatherElements(busy, among_busy, axis=1)), score, class_id


def _overlap(op: OpBuilder, box: ir.Value, penalty: ir.Value, beta: ir.Value) -> Any:
    """[batch, k, k]: IoU − penalty · (d²/c²)^beta for every pair."""
    # x and y lie on an outer axis, so that each operation runs along the long one.
    low, high = op.Split(op.Transpose(box, perm=[0, 2, 1]), axis=1, num_outputs=2, _outputs=2)

    def pairwise(operation: Any, value: ir.Value) -> Any:
        return operation(op.Unsqueeze(value, [-1]), op.Unsqueeze(value, [-2]))

    def over_xy(operation: Any, value: ir.Value) -> Any:
        return op.Squeeze(operation(*op.Split(value, axis=1, num_outputs=2, _outputs=2)), [1])

    shared = op.Sub(pairwise(op.Min, high), pairwise(op.Max, low))
    sides = op.Sub(high, low)
    intersection = over_xy(op.Mul, op.Relu(shared))
    union = op.Sub(pairwise(op.Add, over_xy(op.Mul, sides)), intersection)

    enclosing = op.Sub(pairwise(op.Add, sides), shared)
    apart = pairwise(op.Sub, op.Mul(op.Add(low, high), 0.5))
    d2, c2 = over_xy(op.Add, op.Mul(apart, apart)), over_xy(op.Add, op.Mul(enclosing, enclosing))
    # Boxes of no size give NaN, which exceeds no threshold: they suppress nothing, as in Darknet.
    return op.Sub(op.Div(intersection, union), op.Mul(op.Pow(op.Div(d2, c2), beta), penalty))


def _kept_first(op: OpBuilder, keep: ir.Value, box: ir.Value, score: ir.Value, class_id: ir.Value) -> Any:
    length = size(op, score, 1)
    # Distinct sort keys, since TensorRT's TopK does not keep ties in order.
    priority = op.Cast(op.Sub(length, arange(op, length)), to=FLOAT)
    priority, order = op.TopK(op.Mul(keep, priority), length, axis=1, _outputs=2)
    kept = op.Greater(priority, 0.0)
    box = op.Where(op.Unsqueeze(kept, [2]), _take(op, box, order), 0.0)
    score = op.Where(kept, op.GatherElements(score, order, axis=1), 0.0)
    class_id = op.Where(kept, op.GatherElements(class_id, order, axis=1), 0)
    count = op.Cast(op.ReduceSum(keep, [1], keepdims=0), to=INT32)
    return *(_to_slots(op, value, 1) for value in (box, score, class_id)), count
