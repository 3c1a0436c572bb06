"""w·θ(x)  →  (w·W_θ)·x, so that a layer which only feeds the affinity is never computed."""

import onnx_ir as ir

from .linear import followed
from .match import reads_shape
from .sizes import NotExactError, Size, product
from .terms import Term


def _rows(term: Term) -> Size:
    return product(axis.size for axis in term.axes if axis.weight_stride)


def _has_one_reader(value: ir.Value) -> bool:
    return not value.is_graph_output() and sum(not reads_shape(use.node) for use in value.uses()) == 1


def folded(term: Term, leaving: set[ir.Value]) -> list[Term]:
    """Terms with the same sum, read from as far back as that saves work. `leaving` gains what they skip."""
    constants = []
    while _has_one_reader(term.source):
        try:
            earlier = followed(term)
        except NotExactError:
            break
        computed = [each for each in earlier if not each.is_constant]
        if len(computed) != 1 or _rows(computed[0]) != _rows(term):
            break
        leaving.add(term.source)
        constants += [each for each in earlier if each.is_constant]
        term = computed[0]
    return [term, *constants]
