"""`MLSTM` as kernels that run every step of a batch in one launch."""

from .lowering import lower_mlstm
from .resident import RESIDENT
from .tiled import START, TILED

PLUGINS = (RESIDENT, START, TILED)

__all__ = ["PLUGINS", "lower_mlstm"]
