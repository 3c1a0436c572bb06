"""How a kernel is launched, described once for TensorRT, the GPU launcher and the interpreter."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

# An int, or one of TensorRT's shape expressions. Those have + - * // with the expression on the left.
Size = Any


def blocks(size: Size, block: int) -> Size:
    return (size + (block - 1)) // block


@dataclass(frozen=True)
class Tensor:
    dtype: str
    shape: tuple[Size, ...]


@dataclass(frozen=True)
class Launch:
    """The kernel takes its input pointers, `scalars`, output pointers and `constants`, in that order.

    One compiled kernel serves every shape, so only `outputs`, `programs` and `scalars` may depend on sizes.
    """

    outputs: tuple[Tensor, ...]
    programs: Size
    scalars: Mapping[str, Size]
    constants: Mapping[str, int]
    warps: int = 4
    stages: int = 1


@dataclass(frozen=True)
class Plugin:
    """A Triton kernel as a node. `describe` takes a `Tensor` for each input, then int attributes by keyword.

    TensorRT's builder runs a plugin alone on arbitrary bytes, so a kernel must end and stay in bounds on any.
    """

    name: str
    kernel: Any
    describe: Callable[..., Launch]
    outputs: tuple[str, ...]

    @property
    def inputs(self) -> list[str]:
        return inspect.getfullargspec(self.describe).args

    @property
    def attributes(self) -> list[str]:
        return inspect.getfullargspec(self.describe).kwonlyargs


@dataclass(frozen=True)
class Call:
    """A plugin with the inputs and attributes of one node."""

    plugin: Plugin
    inputs: tuple[Tensor, ...]
    attributes: Mapping[str, int]

    @property
    def launch(self) -> Launch:
        return self.plugin.describe(*self.inputs, **self.attributes)
