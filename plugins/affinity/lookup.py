"""yᵢ = (aᵢ + bₖ)·slopeₖ + offsetₖ at the last key k that query i sees, plus the same for the chunks before."""

import triton
import triton.language as tl

from ..launch import Launch, Plugin, Tensor, blocks
from .sums import CHUNK

_QUERIES = 64
_CHANNELS = 64


@triton.jit
def look_up(
    a: tl.tensor,
    b: tl.tensor,
    slope: tl.tensor,
    offset: tl.tensor,
    carried_slope: tl.tensor,
    carried_offset: tl.tensor,
    divisor: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    channels: tl.tensor,
    y: tl.tensor,
    CHUNK: tl.constexpr,
    QUERIES: tl.constexpr,
    CHANNELS: tl.constexpr,
    VECTOR: tl.constexpr,
) -> None:
    channels = channels // VECTOR * VECTOR
    per_sample = (queries + QUERIES - 1) // QUERIES
    sample = (tl.program_id(0) // per_sample).to(tl.int64)
    i = tl.program_id(0) % per_sample * QUERIES + tl.arange(0, QUERIES)
    b += sample * keys
    # A key that is not finite was sorted first, and must reach every query.
    top = tl.load(b)
    a_i = tl.load(a + sample * queries + i, i < queries, other=0.0).to(tl.float32) + (top - top)

    k = tl.full((QUERIES,), 0, tl.int32)
    left = keys
    while left > 1:
        half = left // 2
        k += tl.where(tl.load(b + k + half) > -a_i, half, 0)
        left -= half
    # A query that sees no key gets the first one, where this ReLU and the offset are both zero.
    f = a_i + tl.load(b + k)
    f = tl.where(f < 0.0, 0.0, f)[:, None]
    f_carried = tl.where(k >= CHUNK, a_i + tl.load(b + k // CHUNK * CHUNK), 0.0)[:, None]
    scale = 1.0 / tl.load(divisor).to(tl.float32)

    row = ((sample * keys + k) * channels)[:, None]
    carried_row = ((sample * ((keys + CHUNK - 1) // CHUNK) + k // CHUNK) * channels)[:, None]
    start = 0
    while start < channels:
        channel = start + tl.arange(0, CHANNELS)[None, :]
        inside = (i < queries)[:, None] & (channel < channels)
        total = f * tl.load(slope + row + channel, inside)
        total += tl.load(offset + row - channels + channel, inside & (k % CHUNK > 0)[:, None], other=0.0)
        carries = inside & (k >= CHUNK)[:, None]
        total += f_carried * tl.load(carried_slope + carried_row + channel, carries, other=0.0)
        total += tl.load(carried_offset + carried_row - channels + channel, carries, other=0.0)
        tl.store(y + (sample * queries + i)[:, None] * channels + channel, total * scale, inside)
        start += CHANNELS


def _describe(
    a: Tensor,
    b: Tensor,
    slope: Tensor,
    offset: Tensor,
    carried_slope: Tensor,
    carried_offset: Tensor,
    divisor: Tensor,
    *,
    vector: int,
    half: int,
) -> Launch:
    """y is fp16 if `half`."""
    (batch, queries), (_, keys, channels) = a.shape, slope.shape
    return Launch(
        outputs=(Tensor("float16" if half else "float32", (batch, queries, channels)),),
        programs=batch * blocks(queries, _QUERIES),
        scalars={"queries": queries, "keys": keys, "channels": channels},
        constants={"CHUNK": CHUNK, "QUERIES": _QUERIES, "CHANNELS": _CHANNELS, "VECTOR": vector},
        warps=8,
    )


LOOKUP = Plugin("AffinityLookup", look_up, _describe, ("y",))
