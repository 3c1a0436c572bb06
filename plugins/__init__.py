"""The contract of each fused op."""

from .contracts import CONCAT_AFFINITY, DOMAIN, DOT_AFFINITY, GREEDY_NMS, GRID_SENSITIVE_DECODE, MLSTM, Contract

__all__ = ["CONCAT_AFFINITY", "DOMAIN", "DOT_AFFINITY", "GREEDY_NMS", "GRID_SENSITIVE_DECODE", "MLSTM", "Contract"]
