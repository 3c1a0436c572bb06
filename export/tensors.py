"""A user's own network, as a graph and as something that runs the original, made into a draft."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing, suppress
from functools import partial

import numpy as np
import onnx_ir as ir
import sympy

from ..engines.bundle import Case
from ..engines.errors import InputError
from ..engines.files import Arrays
from ..engines.manifest import InputSpec
from ..engines.metrics import HALF_TOLERANCE
from ..engines.runtime import OnnxRuntime
from ..plugins import CONCAT_AFFINITY
from ..plugins.contracts import ON_TENSORRT
from .affinity.graph import concat_affinity_sorted_by
from .affinity.pieces import by_definition
from .affinity.rewrite import Outcome, fuse_blocks
from .affinity.sorting import by_network, by_topk
from .assumptions import ASSUMPTIONS, broken, edges_of, input_lengths, probes
from .draft import Draft
from .graphs import TOPK_LIMIT, define
from .half import to_half
from .mlstm.embedded import define_layers
from .tensor_cases import format_feed, reference_case, seeded_feed, seeded_feeds
from .yolo.embedded import define_heads

IN_PIECES = " in pieces"
# The original holds about three tensors of pairs at once. A fixed limit gives every machine the same bundle.
MOST_PAIR_BYTES = 1 << 29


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


def _cases(
    model: ir.Model,
    fused: Sequence[Outcome],
    specs: Sequence[InputSpec],
    examples: Arrays,
    original: Callable[[Arrays], Arrays],
    assumptions: Sequence[sympy.Basic],
) -> list[Case]:
    def fits(lengths: Mapping[str, int]) -> bool:
        return all(pair_bytes(each, lengths) <= MOST_PAIR_BYTES for each in fused)

    cases = []
    tried: set[sympy.Basic] = set()
    untried: set[sympy.Basic] = set()
    for name, feed in seeded_feeds(specs, examples).items():
        if fits(lengths := input_lengths(model, [array.shape for array in feed.values()])):
            cases.append(reference_case(name, feed, original))
        else:
            cases.append(reference_case(name + IN_PIECES, feed, partial(_run_in_pieces, model)))
            untried |= broken(assumptions, lengths)
    for shapes in probes(model, specs, edges_of(assumptions)) if assumptions else ():
        lengths = input_lengths(model, shapes)
        if (new := broken(assumptions, lengths) - tried) and fits(lengths):
            feed = seeded_feed(np.random.default_rng(0), specs, shapes, examples)
            with suppress(InputError):  # the model itself does not take this shape
                cases.append(reference_case(f"branch at {format_feed(feed)}".replace("/", "_"), feed, original))
                tried |= new
    if doubtful := untried - tried:
        raise InputError(
            f"the traced graph assumes {min(map(str, doubtful))}, which is false where the original is too "
            "large to check it against; narrow the range, or export each side of that condition alone"
        )
    return cases


def tensors_draft(
    model: ir.Model,
    specs: Sequence[InputSpec],
    examples: Arrays,
    original: Callable[[Arrays], Arrays],
    half: bool,
) -> Draft:
    assumptions = model.meta.get(ASSUMPTIONS, [])
    model = model.clone()  # a branch that the optimiser dropped still counts as a reader in the original
    precision = "fp16" if half else "fp32"
    layers = define_layers(model, precision) + define_heads(model)
    outcomes = fuse_blocks(model)
    fused = [each for each in outcomes if not each.site.reason]
    largest = input_lengths(model, [spec.max for spec in specs])
    _require_room((each for each in outcomes if each.site.reason), largest)

    cases = _cases(model, fused, specs, examples, original, assumptions)
    tolerances = None
    if half:
        to_half(model, [case.inputs for case in cases])
        tolerances = {str(value.name): HALF_TOLERANCE for value in model.graph.outputs}
    _add_tensorrt_body(model, fused, largest)
    # An input whose example has infinities is a mask.
    finite = [
        spec.name for spec in specs if spec.dtype == "float32" and np.isfinite(examples.get(spec.name, 0)).all()
    ]
    sites = [each.site for each in outcomes] + layers
    return Draft(
        "tensors",
        model,
        specs,
        cases,
        sites,
        tolerances,
        precision=precision,
        finite_inputs=tuple(finite if fused else ()),
    )
