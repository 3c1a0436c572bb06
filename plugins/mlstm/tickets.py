"""Order among the programs of one launch, however few of them the GPU runs at once.

Programs draw numbered tiles from one counter, and a tile waits only for tiles with lower numbers. Those have
been drawn by programs that are running, so the lowest unfinished tile never waits.

The counters are [batch + 1, LINE]. Row 0 holds the next ticket and a seal. Row n + 1 counts the finished tiles
of the n-th group of sequences.
"""

import triton
import triton.language as tl

LINE = 32  # counters that are polled apart get a cache line each
_LINE = tl.constexpr(LINE)


@triton.jit
def _seal(steps: tl.tensor, batch: tl.tensor) -> tl.tensor:
    return (steps << 16) ^ batch ^ 0x5EA1ED00


@triton.jit
def reset(counters: tl.tensor, sequence: tl.tensor, steps: tl.tensor, batch: tl.tensor) -> None:
    """To be called once for each sequence, in an earlier launch."""
    word = tl.arange(0, _LINE)
    tl.store(counters + (sequence + 1) * _LINE + word, 0)
    if sequence == 0:
        tl.store(counters + word, tl.where(word == 1, _seal(steps, batch), 0))


@triton.jit
def were_reset(counters: tl.tensor, steps: tl.tensor, batch: tl.tensor) -> tl.tensor:
    """False on the arbitrary bytes that TensorRT's builder times a plugin with, where a wait might never end."""
    return tl.load(counters + 1) == _seal(steps, batch)


@triton.jit
def draw(counters: tl.tensor) -> tl.tensor:
    return tl.atomic_add(counters, 1, sem="relaxed")


@triton.jit
def finished_tiles(counters: tl.tensor, group: tl.tensor) -> tl.tensor:
    return counters + (group + 1) * _LINE


@triton.jit
def wait(finished: tl.tensor, needed: tl.tensor) -> None:
    seen = tl.atomic_add(finished, 0, sem="acquire")
    while seen < needed:
        seen = tl.atomic_add(finished, 0, sem="acquire")


@triton.jit
def finish(finished: tl.tensor) -> None:
    tl.debug_barrier()  # one thread signals, for the stores of all
    tl.atomic_add(finished, 1, sem="release")
