"""What tracing took for granted about the sizes, and shapes in the range at which that is false.

A trace follows one branch. PyTorch notes the condition, such as `n % 4 == 0`, but the ONNX graph drops it. Most
such conditions are harmless, so a shape that breaks one becomes a case, and the parity check decides.
"""

from collections.abc import Iterator, Sequence

import onnx_ir as ir
import sympy
from torch import SymInt
from torch.export import ExportedProgram

from ..engines.manifest import InputSpec, Shape

ASSUMPTIONS = "assumptions"  # the key in a traced model's `meta`
_NEIGHBOURS = 64  # lengths tried on each axis, which covers a remainder by up to that many


def assumptions_of(program: ExportedProgram) -> list[sympy.Basic]:
    inputs = [node.meta.get("val") for node in program.graph.find_nodes(op="placeholder")]
    sizes = [size for each in inputs for size in getattr(each, "shape", ()) if isinstance(size, SymInt)]
    if not sizes:
        return []
    known = sizes[0].node.shape_env
    noted = [*known.guards, *(each for group in known.deferred_runtime_asserts.values() for each in group)]
    conditions = [each.expr for each in noted]
    for size, bounds in program.range_constraints.items():
        conditions += [size >= bounds.lower] + ([size <= bounds.upper] if bounds.upper.is_Integer else [])
    return [each for each in conditions if each.free_symbols]


def input_lengths(model: ir.Model, shapes: Sequence[Shape]) -> dict[str, int]:
    """Of the inputs' named axes."""
    return {
        str(size): length
        for value, shape in zip(model.graph.inputs, shapes, strict=True)
        for size, length in zip(value.shape or (), shape, strict=False)
        if not isinstance(size, int)
    }


def broken(assumptions: Sequence[sympy.Basic], lengths: dict[str, int]) -> set[sympy.Basic]:
    def is_false(condition: sympy.Basic) -> bool:
        known = {
            each: sympy.Integer(lengths[each.name]) for each in condition.free_symbols if each.name in lengths
        }
        try:
            return condition.xreplace(known) is sympy.false
        except ZeroDivisionError:
            return True

    return set(filter(is_false, assumptions))


def probes(model: ir.Model, specs: Sequence[InputSpec], edges: Sequence[int] = ()) -> Iterator[list[Shape]]:
    """Small shapes in the range that differ along one axis at a time, also just past each of `edges`."""
    low, high = (input_lengths(model, [getattr(spec, end) for spec in specs]) for end in ("min", "max"))
    base = {name: min(max(low[name], 2), high[name]) for name in low}
    for name in low:
        for length in sorted(
            {*range(base[name], base[name] + _NEIGHBOURS), *(edge + 1 for edge in edges), high[name]}
        ):
            lengths = base | {name: length}
            shapes = [
                tuple(size if isinstance(size, int) else lengths[str(size)] for size in value.shape or ())
                for value in model.graph.inputs
            ]
            if all(map(InputSpec.admits, specs, shapes)):
                yield shapes


def edges_of(assumptions: Sequence[sympy.Basic]) -> list[int]:
    return [int(each.rhs) for each in assumptions if each.is_Relational and each.rhs.is_Integer]
