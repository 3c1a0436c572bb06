"""The two stages of a step, for one tile: a group of sequences by a few columns of a weight matrix."""

import triton
import triton.language as tl

from .cell import next_state
from .tickets import wait


@triton.jit
def _product(
    x: tl.tensor,
    running: tl.tensor,
    w: tl.tensor,
    finished: tl.tensor,
    needed: tl.tensor,
    PADDED: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """x·wᵀ once x is ready. x [sequences, 1] and w [columns, 1] point at rows of PADDED numbers."""
    k = tl.arange(0, DEPTH)[None, :]
    if x.shape[0] == 1:
        # One sequence is bound by reading the weights. They do not depend on x, so they load during the wait.
        weights = tl.load(w + k, k < PADDED, other=0.0)
        wait(finished, needed)
        x_k = tl.load(x + k, k < PADDED, other=0.0, cache_modifier=".cg")
        column = tl.sum(weights.to(tl.float32) * x_k.to(tl.float32), 1)
        for start in range(DEPTH, PADDED, DEPTH):
            weights = tl.load(w + start + k, start + k < PADDED, other=0.0)
            x_k = tl.load(x + start + k, start + k < PADDED, other=0.0, cache_modifier=".cg")
            column += tl.sum(weights.to(tl.float32) * x_k.to(tl.float32), 1)
        total = column[None, :]
    else:
        wait(finished, needed)
        total = tl.full((x.shape[0], w.shape[0]), 0.0, tl.float32)
        for start in range(0, PADDED, DEPTH):
            x_k = tl.load(x + start + k, running, other=0.0, cache_modifier=".cg")
            total = tl.dot(x_k, tl.trans(tl.load(w + start + k)), total, input_precision="ieee")
    return total


@triton.jit
def m_tile(
    mx: tl.tensor,
    wmh: tl.tensor,
    h: tl.tensor,
    m: tl.tensor,
    unit: tl.tensor,
    running: tl.tensor,
    finished: tl.tensor,
    needed: tl.tensor,
    HIDDEN: tl.constexpr,
    PADDED: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """m = mx ⊙ (h·Wmh) at `unit` [units]. mx, h and m [sequences, 1] point at each sequence's row."""
    x_part = tl.load(mx + unit[None, :], running & (unit < HIDDEN)[None, :], other=0.0)
    h_part = _product(h, running, wmh + unit[:, None] * PADDED, finished, needed, PADDED, DEPTH)
    tl.store(m + unit[None, :], x_part * h_part, running)


@triton.jit
def gate_tile(
    zx: tl.tensor,
    wh: tl.tensor,
    m: tl.tensor,
    c: tl.tensor,
    first_unit: tl.tensor,
    running: tl.tensor,
    finished: tl.tensor,
    needed: tl.tensor,
    HIDDEN: tl.constexpr,
    PADDED: tl.constexpr,
    UNITS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The next h and c [sequences, UNITS]. The four gates of a unit are adjacent rows of `wh`."""
    column = 4 * first_unit + tl.arange(0, 4 * UNITS)
    real = running & (column < 4 * HIDDEN)[None, :]
    x_part = tl.load(zx + (column % 4 * HIDDEN + column // 4)[None, :], real, other=0.0)
    z = x_part + _product(m, running, wh + column[:, None] * PADDED, finished, needed, PADDED, DEPTH)
    i_and_o, f_and_u = tl.split(tl.reshape(z, (z.shape[0], UNITS, 2, 2)))
    i, o = tl.split(i_and_o)
    f, u = tl.split(f_and_u)
    unit = first_unit + tl.arange(0, UNITS)[None, :]
    h_next, c_next = next_state(i, f, o, u, tl.load(c + unit, running, other=0.0, cache_modifier=".cg"))
    return h_next, c_next
