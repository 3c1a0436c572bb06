"""The two stages of a step, for one tile: a group of sequences by a few columns of a weight matrix."""

import triton
import triton.language as tl

from .cell import next_state, table_column
from .tickets import wait


@triton.constexpr_function
def panel_width(bits: int) -> int:
    """Weights lie as [columns / width, in, width].

    An fp32 product needs adjacent columns, or its reads of shared memory conflict up to 32 ways. Tensor cores
    do not, and whole columns leave one sequence's product the registers for two programs on a processor.
    """
    return 16 if bits == 32 else 1


@triton.jit
def _vector_product(
    x: tl.tensor, k: tl.tensor, weights: tl.tensor, PADDED: tl.constexpr, K_AXIS: tl.constexpr
) -> tl.tensor:
    # With x loaded in another shape, Triton moves it or the weights between threads.
    if K_AXIS == 1:
        x_k = tl.load(x + k[None, :], k[None, :] < PADDED, other=0.0, cache_modifier=".cg")
    else:
        x_k = tl.load(tl.reshape(x, (1,)) + k, k < PADDED, other=0.0, cache_modifier=".cg")[:, None]
    return tl.sum(weights.to(tl.float32) * x_k.to(tl.float32), K_AXIS)


@triton.jit
def _product(
    x: tl.tensor,
    running: tl.tensor,
    w: tl.tensor,
    column: tl.tensor,
    finished: tl.tensor,
    needed: tl.tensor,
    PADDED: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """x·w at `column` [columns], once x is ready. x [sequences, 1] points at rows of PADDED numbers."""
    PANEL: tl.constexpr = panel_width(w.dtype.element_ty.primitive_bitwidth)
    k, first = tl.arange(0, DEPTH), column // PANEL * (PANEL * PADDED) + column % PANEL
    if x.shape[0] == 1:
        K_AXIS: tl.constexpr = 1 if PANEL == 1 else 0  # what is adjacent in memory comes last
        k_of_w = tl.expand_dims(k, 1 - K_AXIS)
        w += tl.expand_dims(first, K_AXIS) + k_of_w * PANEL
        # One sequence is bound by reading the weights. They do not depend on x, so they load during the wait.
        weights = tl.load(w, k_of_w < PADDED, other=0.0)
        wait(finished, needed)
        part = _vector_product(x, k, weights, PADDED, K_AXIS)
        for start in range(DEPTH, PADDED, DEPTH):
            weights = tl.load(w + start * PANEL, start + k_of_w < PADDED, other=0.0)
            part += _vector_product(x, start + k, weights, PADDED, K_AXIS)
        total = part[None, :]
    else:
        w += first[None, :] + k[:, None] * PANEL
        wait(finished, needed)
        total = tl.full((x.shape[0], column.shape[0]), 0.0, tl.float32)
        for start in range(0, PADDED, DEPTH):
            x_k = tl.load(x + start + k[None, :], running, other=0.0, cache_modifier=".cg")
            total = tl.dot(x_k, tl.load(w + start * PANEL), total, input_precision="ieee")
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
    h_part = _product(h, running, wmh, unit, finished, needed, PADDED, DEPTH)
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
    """The next h and c [sequences, UNITS]."""
    column = 4 * first_unit + tl.arange(0, 4 * UNITS)
    real = running & (column < 4 * HIDDEN)[None, :]
    x_part = tl.load(zx + table_column(column, HIDDEN)[None, :], real, other=0.0)
    z = x_part + _product(m, running, wh, column, finished, needed, PADDED, DEPTH)
    c_last = tl.load(c + first_unit + tl.arange(0, UNITS)[None, :], running, other=0.0, cache_modifier=".cg")
    h_next, c_next = next_state(tl.reshape(z, (z.shape[0], UNITS, 2, 2)), c_last)
    return h_next, c_next
