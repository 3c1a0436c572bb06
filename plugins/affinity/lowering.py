"""ConcatAffinity  →  AffinitySort, any AffinityMerges, AffinitySums, AffinityCarry, AffinityLookup"""

import math
from collections.abc import Sequence

import onnx_ir as ir

from ..nodes import Nodes, static_size
from .lookup import LOOKUP
from .sort import FAN_IN, FIRST_RUN, MERGE, SORT
from .sums import CARRY, SUMS

_WHOLE_SAMPLE = 1 << 30
_WIDEST_LOAD = 8  # elements of fp16


def lower_affinity(nodes: Nodes, a: ir.Value, b: ir.Value, g: ir.Value, divisor: ir.Value) -> Sequence[ir.Value]:
    # The last merge joins all the runs that are left, so planning for too few keys costs only time.
    keys = static_size(b, 1) or static_size(g, 1) or FIRST_RUN * FAN_IN**2
    b, order = nodes.plugin(SORT, b)
    run = FIRST_RUN
    while run < keys:
        merged = run * FAN_IN if run * FAN_IN < keys else _WHOLE_SAMPLE
        b, order = nodes.plugin(MERGE, b, order, run=run, merged=merged)
        run = merged

    vector = math.gcd(static_size(g, 2) or 1, _WIDEST_LOAD)
    sums = nodes.plugin(SUMS, b, order, g, vector=vector)
    carried = nodes.plugin(CARRY, b, *sums, vector=vector)
    half = int(g.dtype == ir.DataType.FLOAT16)
    return nodes.plugin(LOOKUP, a, b, *sums, *carried, nodes.as_vector(divisor), vector=vector, half=half)
