"""`ConcatAffinity` as kernels: sort the keys, sum them in that order, and look each query up."""

from .lookup import LOOKUP
from .lowering import lower_affinity
from .sort import MERGE, SORT
from .sums import CARRY, SUMS

PLUGINS = (SORT, MERGE, SUMS, CARRY, LOOKUP)

__all__ = ["PLUGINS", "lower_affinity"]
