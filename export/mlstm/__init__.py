"""The multiplicative LSTM."""

from .reference import MLSTM, MLSTMEncoder

__all__ = ["MLSTM", "MLSTMEncoder"]
