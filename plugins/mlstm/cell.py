"""What both mLSTM kernels share: the gates, which they keep unit by unit where the contract has gate by gate."""

import numpy as np
import triton
import triton.language as tl
from numpy.typing import NDArray


def by_unit(weights: NDArray[np.floating]) -> NDArray[np.floating]:
    """[in, gates · out] as [in, out, gates]."""
    return weights.reshape(len(weights), -1, len(weights)).swapaxes(1, 2)


@triton.jit
def table_column(column: tl.tensor, HIDDEN: tl.constexpr) -> tl.tensor:
    """Where `zx_table` has what belongs to this column of `by_unit(wh)`."""
    return column % 4 * HIDDEN + column // 4


@triton.jit
def table_row(entry: tl.tensor, table_rows: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(entry, 0), table_rows - 1).to(tl.int64)


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    # The GPU's own tanh has 11 bits. Near zero this quotient cancels, and the series takes over.
    square = x * x
    series = x + x * square * (square * (2.0 / 15.0 - square * (17.0 / 315.0)) - 1.0 / 3.0)
    return tl.where(square < 0.04, series, 1.0 - 2.0 / (1.0 + tl.exp(2.0 * x)))


@triton.jit
def next_state(z: tl.tensor, c: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """h and c, from the gates z [..., units, 2, 2] before their activations."""
    i_and_o, f_and_u = tl.split(z)
    i, o = tl.split(i_and_o)
    f, u = tl.split(f_and_u)
    c = c / (1.0 + tl.exp(-f)) + _tanh(u) / (1.0 + tl.exp(-i))
    return _tanh(c) / (1.0 + tl.exp(-o)), c
