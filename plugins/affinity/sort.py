"""Keys in falling order of b. Each key counts those ahead of it, so no program waits for another.

`sort_runs` orders runs of keys by comparing every pair in a run. `merge_runs` joins sorted runs with a binary
search in each. Of two equal keys the earlier is ahead, which makes the ranks distinct.
"""

import triton
import triton.language as tl

from ..launch import Launch, Plugin, Tensor, blocks

FIRST_RUN = 1024
FAN_IN = 16
_SORT_BLOCK = 32
_MERGE_BLOCK = 128


@triton.jit
def _load_keys(b: tl.tensor, j: tl.tensor, keys: tl.tensor) -> tl.tensor:
    """A NaN has no place in an order. It and both infinities go first, where the lookup finds them."""
    key = tl.load(b + j, j < keys, other=0.0).to(tl.float32)
    key = tl.where(tl.abs(key) < float("inf"), key, float("inf"))
    return tl.where(j < keys, key, -float("inf"))


@triton.jit
def sort_runs(
    b: tl.tensor,
    keys: tl.tensor,
    b_sorted: tl.tensor,
    order: tl.tensor,
    RUN: tl.constexpr,
    BLOCK: tl.constexpr,
    OTHERS: tl.constexpr,
) -> None:
    per_sample = (keys + BLOCK - 1) // BLOCK
    sample = (tl.program_id(0) // per_sample).to(tl.int64) * keys
    first = tl.program_id(0) % per_sample * BLOCK
    i = first + tl.arange(0, BLOCK)
    mine = _load_keys(b + sample, i, keys)

    run = first // RUN * RUN
    ahead = tl.full((BLOCK, OTHERS), 0, tl.int32)
    start = run
    while start < tl.minimum(run + RUN, keys):
        j = start + tl.arange(0, OTHERS)[None, :]
        other = _load_keys(b + sample, j, keys)
        ahead += tl.where(j < i[:, None], other >= mine[:, None], other > mine[:, None]).to(tl.int32)
        start += OTHERS
    place = sample + run + tl.sum(ahead, 1)
    tl.store(b_sorted + place, mine, i < keys)
    tl.store(order + place, i, i < keys)


def _describe_sort(b: Tensor) -> Launch:
    batch, keys = b.shape
    return Launch(
        outputs=(Tensor("float32", b.shape), Tensor("int32", b.shape)),
        programs=batch * blocks(keys, _SORT_BLOCK),
        scalars={"keys": keys},
        constants={"RUN": FIRST_RUN, "BLOCK": _SORT_BLOCK, "OTHERS": 256},
        warps=8,
    )


@triton.jit
def merge_runs(
    b: tl.tensor,
    order: tl.tensor,
    keys: tl.tensor,
    b_merged: tl.tensor,
    order_merged: tl.tensor,
    RUN: tl.constexpr,
    MERGED: tl.constexpr,
    ROUNDS: tl.constexpr,
    FAN_IN: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    per_sample = (keys + BLOCK - 1) // BLOCK
    sample = (tl.program_id(0) // per_sample).to(tl.int64) * keys
    first = tl.program_id(0) % per_sample * BLOCK
    i = first + tl.arange(0, BLOCK)
    mine = tl.load(b + sample + i, i < keys, other=0.0)

    own_run = first // RUN * RUN
    start = first // MERGED * MERGED
    end = tl.minimum(start + MERGED, keys)
    place = start + i - own_run
    while start < end:
        run = start + tl.arange(0, FAN_IN)[:, None] * RUN
        length = tl.where(run == own_run, 0, tl.minimum(end - run, RUN))
        before_run = b + sample + run - 1
        ahead = tl.full((FAN_IN, BLOCK), 0, tl.int32)
        for halvings in tl.static_range(ROUNDS):
            probe = ahead + (RUN >> halvings)
            other = tl.load(before_run + probe, probe <= length, other=float("nan"))
            ahead = tl.where(tl.where(run < own_run, other >= mine, other > mine), probe, ahead)
        place += tl.sum(ahead, 0)
        start += FAN_IN * RUN
    tl.store(b_merged + sample + place, mine, i < keys)
    tl.store(order_merged + sample + place, tl.load(order + sample + i, i < keys), i < keys)


def _describe_merge(b: Tensor, order: Tensor, *, run: int, merged: int) -> Launch:
    """Sorted runs of `run` keys become sorted runs of `merged`. Both are powers of two."""
    batch, keys = b.shape
    return Launch(
        outputs=(b, order),
        programs=batch * blocks(keys, _MERGE_BLOCK),
        scalars={"keys": keys},
        constants={
            "RUN": run,
            "MERGED": merged,
            "ROUNDS": run.bit_length(),
            "FAN_IN": FAN_IN,
            "BLOCK": _MERGE_BLOCK,
        },
        warps=8,
    )


SORT = Plugin("AffinitySort", sort_runs, _describe_sort, ("b_sorted", "order"))
MERGE = Plugin("AffinityMerge", merge_runs, _describe_merge, ("b_merged", "order_merged"))
