"""Darknet's layers as PyTorch modules. Each takes the outputs of the layers that it reads."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

Activation = Callable[[Tensor], Tensor]

ACTIVATIONS: dict[str, Activation] = {
    "linear": lambda x: x,
    "logistic": torch.sigmoid,
    "relu": torch.relu,
    "relu6": functional.relu6,
    "leaky": partial(functional.leaky_relu, negative_slope=0.1),
    "mish": functional.mish,
    "swish": functional.silu,
    "relie": partial(functional.leaky_relu, negative_slope=0.01),
    "elu": functional.elu,
    "gelu": partial(functional.gelu, approximate="tanh"),
    "tanh": torch.tanh,
    "hardtan": functional.hardtanh,
}


class Convolutional(nn.Module):
    def __init__(self, conv: nn.Conv2d, norm: nn.BatchNorm2d | None, activation: Activation) -> None:
        super().__init__()
        self.conv, self.norm, self.activation = conv, norm, activation

    def forward(self, x: Tensor) -> Tensor:
        return self.activation(self.conv(x) if self.norm is None else self.norm(self.conv(x)))


class MaxPool(nn.Module):
    """`padding` is the total on each axis, with the smaller half before. Padded cells never win."""

    def __init__(self, size: int, stride: int, padding: int) -> None:
        super().__init__()
        self.size, self.stride, self.padding = size, stride, padding

    def forward(self, x: Tensor) -> Tensor:
        before, extra = divmod(self.padding, 2)
        if extra:
            x = functional.pad(x, (0, 1, 0, 1), value=-torch.inf)
        pooled: Tensor = functional.max_pool2d(x, self.size, self.stride, before)
        return pooled


class Route(nn.Module):
    def __init__(self, groups: int = 1, group: int = 0) -> None:
        super().__init__()
        self.groups, self.group = groups, group

    def forward(self, *sources: Tensor) -> Tensor:
        widths = [x.shape[1] // self.groups for x in sources]
        return torch.cat([x.narrow(1, self.group * n, n) for x, n in zip(sources, widths, strict=True)], dim=1)


class Shortcut(nn.Module):
    """Keeps the channels of `x`, and adds as many of each other's as both have.

    `weights` is [sources, 1 or channels], if they are learned.
    """

    def __init__(self, activation: Activation, weights: Tensor | None = None, normalisation: str = "none") -> None:
        super().__init__()
        self.activation, self.normalisation = activation, normalisation
        self.weights = None if weights is None else nn.Parameter(weights)

    def forward(self, x: Tensor, *others: Tensor) -> Tensor:
        parts = [x]
        for other in others:
            lacking = x.shape[1] - other.shape[1]
            parts.append(
                functional.pad(other, (0, 0, 0, 0, 0, lacking)) if lacking > 0 else other[:, : x.shape[1]]
            )
        if self.weights is not None:
            parts = [
                part * w[:, None, None] for part, w in zip(parts, self._normalised(self.weights), strict=True)
            ]
        return self.activation(sum(parts[1:], parts[0]))

    def _normalised(self, w: Tensor) -> Tensor:
        if self.normalisation == "none":
            return w
        w = (w - w.amax(0)).exp() if self.normalisation == "softmax" else w.relu()
        return w / (w.sum(0) + 1e-4)


class Gate(nn.Module):
    """The previous layer times another, for [scale_channels] and [sam]."""

    def __init__(self, activation: Activation) -> None:
        super().__init__()
        self.activation = activation

    def forward(self, gate: Tensor, x: Tensor) -> Tensor:
        return self.activation(gate * x)


class Upsample(nn.Module):
    def __init__(self, stride: int, scale: float) -> None:
        super().__init__()
        self.stride, self.scale = stride, scale

    def forward(self, x: Tensor) -> Tensor:
        enlarged: Tensor = functional.interpolate(x, scale_factor=self.stride, mode="nearest")
        return enlarged * self.scale


class Darknet(nn.Module):
    """Gives the outputs of the layers `taps`. Layer i reads the layers `sources[i]`, where -1 is the input."""

    def __init__(self, layers: Sequence[nn.Module], sources: Sequence[Sequence[int]], taps: Sequence[int]) -> None:
        super().__init__()
        self.layers, self.sources, self.taps = nn.ModuleList(layers), sources, taps

    def forward(self, x: Tensor) -> list[Tensor]:
        outputs = {-1: x}
        for index, (layer, sources) in enumerate(zip(self.layers, self.sources, strict=True)):
            outputs[index] = layer(*(outputs[source] for source in sources))
        return [outputs[tap] for tap in self.taps]
