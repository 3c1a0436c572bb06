"""A user's own network, as a graph and as something that runs the original, made into a draft."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing
from functools import partial

import numpy as np
import onnx_ir as ir

from ..engines.errors import InputError
from ..engines.files import Arrays
from ..engines.manifest import InputSpec, Shape
from ..engines.metrics import HALF_TOLERANCE
from ..engines.runtime import OnnxRuntime
from ..plugins import CONCAT_AFFINITY
from ..plugins.contracts import ON_TENSORRT
from .affinity.graph import concat_affinity_sorted_by
from .affinity.pieces import by_definition
from .affinity.rewrite import Outcome, fuse_blocks
from .affinity.sorting import by_network, by_topk
from .draft import Draft
from .graphs import TOPK_LIMIT, define
from .half import to_half
from .tensor_cases import reference_case, seeded_feeds

IN_PIECES = " in pieces"
# The original holds about three tensors of pairs at once. A fixed limit gives every machine the same bundle.
MOST_PAIR_BYTES = 1 << 29


def _lengths(model: ir.Model, shapes: Iterable[Shape]) -> Mapping[str, int]:
    """Of the inputs' named axes."""
    return {
        str(size): length
        for value, shape in zip(model.graph.inputs, shapes, strict=True)
        for size, length in zip(value.shape or (), shape, strict=False)
    }


def pair_bytes(outcome: Outcome, lengths: Mapping[str, int]) -> int:
    """Of the largest tensor that the original block makes."""
    return 4 * max((size.at(lengths) or 0 for size in outcome.pairs), default=0)


def _require_room(left: Iterable[Outcome], lengths: Mapping[str, int]) -> None:
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    for outcome in left:
        if (needed := 2 * pair_bytes(outcome, lengths)) > memory:
            raise InputError(
                f"the block at {outcome.site.where} cannot be fused, since {outcome.site.reason}; it needs over "
                f"{needed / 1e9:,.0f} GB, and this machine has {memory / 1e9:.0f}: export it for a smaller input"
            )


def _add_tensorrt_body(model: ir.Model, fused: Sequence[Outcome], lengths: Mapping[str, int]) -> None:
    keys = [each.keys.at(lengths) for each in fused if each.keys and each.site.op == CONCAT_AFFINITY.name]
    if keys:
        sort = by_topk if all(count and count <= TOPK_LIMIT for count in keys) else by_network
        define(model, CONCAT_AFFINITY, concat_affinity_sorted_by(sort), CONCAT_AFFINITY.name + ON_TENSORRT)


def _run_in_pieces(model: ir.Model, feed: Arrays) -> Arrays:
    with closing(OnnxRuntime(by_definition(model))) as runtime:
        return runtime.run(feed)


def tensors_draft(
    model: ir.Model,
    specs: Sequence[InputSpec],
    examples: Arrays,
    original: Callable[[Arrays], Arrays],
    half: bool,
) -> Draft:
    model = model.clone()  # a branch that the optimiser dropped still counts as a reader in the original
    outcomes = fuse_blocks(model)
    fused = [each for each in outcomes if not each.site.reason]
    largest = _lengths(model, (spec.max for spec in specs))
    _require_room((each for each in outcomes if each.site.reason), largest)

    cases = []
    for name, feed in seeded_feeds(specs, examples).items():
        lengths = _lengths(model, (array.shape for array in feed.values()))
        if any(pair_bytes(each, lengths) > MOST_PAIR_BYTES for each in fused):
            cases.append(reference_case(name + IN_PIECES, feed, partial(_run_in_pieces, model)))
        else:
            cases.append(reference_case(name, feed, original))

    tolerances = None
    if half:
        to_half(model, [case.inputs for case in cases])
        tolerances = {str(value.name): HALF_TOLERANCE for value in model.graph.outputs}
    _add_tensorrt_body(model, fused, largest)
    # An input whose example has infinities is a mask.
    finite = [
        spec.name for spec in specs if spec.dtype == "float32" and np.isfinite(examples.get(spec.name, 0)).all()
    ]
    sites = [each.site for each in outcomes]
    return Draft(
        "tensors",
        model,
        specs,
        cases,
        sites,
        tolerances,
        precision="fp16" if half else "fp32",
        finite_inputs=tuple(finite if fused else ()),
    )
