"""The prefix sums `slope` and `offset` of export/affinity/graph.py, in two levels.

`sum_chunks` sums within each chunk of sorted keys, and `carry_chunks` over the chunks. Both keep an offset one
row early: row k holds the offset at key k + 1, so a chunk's last row is what it passes on to the next.
"""

import triton
import triton.language as tl

from ..launch import Launch, Plugin, Tensor, blocks

CHUNK = 128
_SUM_CHANNELS = 32
_CARRY_CHANNELS = 16


@triton.jit
def sum_chunks(
    b: tl.tensor,
    order: tl.tensor,
    g: tl.tensor,
    keys: tl.tensor,
    channels: tl.tensor,
    slope: tl.tensor,
    offset: tl.tensor,
    CHUNK: tl.constexpr,
    CHANNELS: tl.constexpr,
    VECTOR: tl.constexpr,
) -> None:
    channels = channels // VECTOR * VECTOR  # the same number, which the compiler now knows to be a multiple
    chunks, strips = (keys + CHUNK - 1) // CHUNK, (channels + CHANNELS - 1) // CHANNELS
    sample = (tl.program_id(0) // strips // chunks).to(tl.int64) * keys
    k = tl.program_id(0) // strips % chunks * CHUNK + tl.arange(0, CHUNK)[:, None]
    channel = tl.program_id(0) % strips * CHANNELS + tl.arange(0, CHANNELS)[None, :]
    inside = (k < keys) & (channel < channels)

    j = tl.minimum(tl.maximum(tl.load(order + sample + k, k < keys, other=0), 0), keys - 1)
    total = tl.cumsum(tl.load(g + (sample + j) * channels + channel, inside, other=0.0).to(tl.float32), 0)
    drop = tl.load(b + sample + tl.minimum(k, keys - 1)) - tl.load(b + sample + tl.minimum(k + 1, keys - 1))
    cell = (sample + k) * channels + channel
    tl.store(slope + cell, total, inside)
    tl.store(offset + cell, tl.cumsum(drop * total, 0), inside)


def _describe_sums(b: Tensor, order: Tensor, g: Tensor, *, vector: int) -> Launch:
    """`vector` divides the number of channels."""
    batch, keys, channels = g.shape
    table = Tensor("float32", g.shape)
    return Launch(
        outputs=(table, table),
        programs=batch * blocks(keys, CHUNK) * blocks(channels, _SUM_CHANNELS),
        scalars={"keys": keys, "channels": channels},
        constants={"CHUNK": CHUNK, "CHANNELS": _SUM_CHANNELS, "VECTOR": vector},
        warps=8,
    )


@triton.jit
def carry_chunks(
    b: tl.tensor,
    slope: tl.tensor,
    offset: tl.tensor,
    keys: tl.tensor,
    channels: tl.tensor,
    carried_slope: tl.tensor,
    carried_offset: tl.tensor,
    CHUNK: tl.constexpr,
    CHANNELS: tl.constexpr,
    VECTOR: tl.constexpr,
) -> None:
    """Row n of `carried_slope` sums the chunks before n. That of `carried_offset` is the offset at chunk n + 1."""
    channels = channels // VECTOR * VECTOR
    chunks, strips = (keys + CHUNK - 1) // CHUNK, (channels + CHANNELS - 1) // CHANNELS
    sample = (tl.program_id(0) // strips).to(tl.int64)
    channel = tl.program_id(0) % strips * CHANNELS + tl.arange(0, CHANNELS)[None, :]

    slope_so_far = tl.full((1, CHANNELS), 0.0, tl.float32)
    offset_so_far = tl.full((1, CHANNELS), 0.0, tl.float32)
    start = 0
    while start < chunks:
        n = start + tl.arange(0, CHUNK)[:, None]
        inside = (n < chunks) & (channel < channels)
        has_next = n + 1 < chunks
        first = sample * keys + n * CHUNK
        slope_gain = tl.load(slope + (first - 1) * channels + channel, inside & (n > 0), other=0.0)
        slope_before = slope_so_far + tl.cumsum(slope_gain, 0)
        drop = tl.load(b + first, has_next, other=0.0) - tl.load(b + first + CHUNK, has_next, other=0.0)
        own_offset = tl.load(offset + (first + CHUNK - 1) * channels + channel, inside & has_next, other=0.0)
        offset_gain = drop * slope_before + own_offset

        cell = (sample * chunks + n) * channels + channel
        tl.store(carried_slope + cell, slope_before, inside)
        tl.store(carried_offset + cell, offset_so_far + tl.cumsum(offset_gain, 0), inside)
        slope_so_far += tl.sum(slope_gain, 0, keep_dims=True)
        offset_so_far += tl.sum(offset_gain, 0, keep_dims=True)
        start += CHUNK


def _describe_carry(b: Tensor, slope: Tensor, offset: Tensor, *, vector: int) -> Launch:
    batch, keys, channels = slope.shape
    table = Tensor("float32", (batch, blocks(keys, CHUNK), channels))
    return Launch(
        outputs=(table, table),
        programs=batch * blocks(channels, _CARRY_CHANNELS),
        scalars={"keys": keys, "channels": channels},
        constants={"CHUNK": CHUNK, "CHANNELS": _CARRY_CHANNELS, "VECTOR": vector},
    )


SUMS = Plugin("AffinitySums", sum_chunks, _describe_sums, ("slope", "offset"))
CARRY = Plugin("AffinityCarry", carry_chunks, _describe_carry, ("carried_slope", "carried_offset"))
