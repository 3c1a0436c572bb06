"""What both mLSTM kernels share: the table row of a step, and the gates."""

import triton
import triton.language as tl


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
def next_state(
    i: tl.tensor, f: tl.tensor, o: tl.tensor, u: tl.tensor, c: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """h and c, from the gates before their activations."""
    c = c / (1.0 + tl.exp(-f)) + _tanh(u) / (1.0 + tl.exp(-i))
    return _tanh(c) / (1.0 + tl.exp(-o)), c
