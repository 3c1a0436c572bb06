"""A cfg's sections as a network, with Darknet's defaults. What is not implemented is refused by its line."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

import torch
from torch import nn

from .cfg import Section
from .layers import ACTIVATIONS, Activation, Convolutional, Darknet, Gate, MaxPool, Route, Shortcut, Upsample

MAX_LAYER_ELEMENTS = 1 << 28

# Options that change what Darknet infers, each with the value at which it does nothing. Darknet's other
# options are for training, and it ignores those that it does not know.
_UNSUPPORTED: dict[str, dict[str, str | None]] = {
    "convolutional": {
        **dict.fromkeys(("antialiasing", "binary", "xnor", "bin_output", "cbn", "coordconv", "flipped"), "0"),
        **dict.fromkeys(("sway", "rotate", "stretch", "stretch_sway", "dontload", "dontloadscales"), "0"),
        **dict.fromkeys(("share_index", "stride_x", "stride_y")),
    },
    "maxpool": {
        "antialiasing": "0",
        "maxpool_depth": "0",
        "maxpool_zero_nonmax": "0",
        "stride_x": None,
        "stride_y": None,
    },
}
_ALIASES = {"network": "net", "conv": "convolutional", "max": "maxpool", "avg": "avgpool"}

Meaning = TypeVar("Meaning")
Extent = tuple[int, int, int]  # channels, height, width


@dataclass(frozen=True)
class Layer:
    module: nn.Module
    sources: Sequence[int]
    extent: Extent


@dataclass
class Architecture:
    """The layers so far. Their parameters have shapes but no memory until `load_weights`."""

    input_extent: Extent
    letter_box: bool
    layers: list[Layer] = field(default_factory=list)
    yolos: dict[int, Section] = field(default_factory=dict)

    @property
    def last(self) -> int:
        return len(self.layers) - 1

    def extent(self, index: int) -> Extent:
        return self.layers[index].extent if index >= 0 else self.input_extent

    def earlier(self, section: Section, key: str) -> list[int]:
        indices = [each + len(self.layers) if each < 0 else each for each in section.integers(key)]
        if not all(0 <= index <= self.last for index in indices):
            raise section.error(f"names a layer that does not come before this one, {len(self.layers)}", key)
        return indices

    def network(self) -> Darknet:
        """Gives the input of each [yolo], or the last layer's output if there is none."""
        modules, sources = [each.module for each in self.layers], [each.sources for each in self.layers]
        return Darknet(modules, sources, list(self.yolos) or [self.last]).eval()


def _activation(section: Section, default: str) -> Activation:
    name = section.text("activation", default)
    if name == "silu":
        raise section.error(
            "is ambiguous: Darknet runs it as relu, other trainers as swish; write the one that was trained",
            "activation",
        )
    if name not in ACTIVATIONS:
        raise section.error(f"is not supported; trifuse has {', '.join(ACTIVATIONS)}", "activation")
    return ACTIVATIONS[name]


def _convolutional(section: Section, so_far: Architecture) -> Layer:
    channels, height, width = so_far.extent(so_far.last)
    filters, size, stride, groups = (section.integer(key, 1) for key in ("filters", "size", "stride", "groups"))
    padding = size // 2 if section.integer("pad", 0, least=0) else section.integer("padding", 0, least=0)
    dilation = section.integer("dilation", 1) if size > 1 else 1
    if dilation > 1 and 2 * padding != size - 1:
        raise section.error("is supported only with pad=1 and an odd size", "dilation")
    if channels % groups or filters % groups:
        raise section.error(f"must divide both {channels} input channels and {filters} filters", "groups")
    _require_sane(section, (filters, channels // groups, size * size))
    _require_sane(section, (channels, height + 2 * padding * dilation, width + 2 * padding * dilation))
    normalised = section.integer("batch_normalize", 0, least=0) > 0
    conv = nn.Conv2d(channels, filters, size, stride, padding * dilation, dilation, groups, bias=not normalised)
    module = Convolutional(conv, nn.BatchNorm2d(filters) if normalised else None, _activation(section, "logistic"))
    height, width = ((side + 2 * padding - size) // stride + 1 for side in (height, width))
    return Layer(module, [so_far.last], (filters, height, width))


def _maxpool(section: Section, so_far: Architecture) -> Layer:
    channels, *sides = so_far.extent(so_far.last)
    stride = section.integer("stride", 1)
    size = section.integer("size", stride)
    padding = section.integer("padding", size - 1, least=0)
    if padding >= size:
        raise section.error("must be less than the size", "padding")
    _require_sane(section, (channels, size, size))
    height, width = ((side + padding - size) // stride + 1 for side in sides)
    # Most halving pools never reach their one padded cell, and run faster without it.
    if padding % 2 and all((side + padding - size) % stride for side in sides):
        padding -= 1
    return Layer(MaxPool(size, stride, padding), [so_far.last], (channels, height, width))


def _shared_sides(section: Section, key: str, extents: Sequence[Extent]) -> tuple[int, int]:
    if len({extent[1:] for extent in extents}) > 1:
        found = " and ".join(f"{width}x{height}" for _, height, width in extents)
        raise section.error(f"joins layers of different sizes, {found}; check width and height in [net]", key)
    return extents[0][1:]


def _route(section: Section, so_far: Architecture) -> Layer:
    sources = so_far.earlier(section, "layers")
    extents = [so_far.extent(index) for index in sources]
    groups, group = section.integer("groups", 1), section.integer("group_id", 0, least=0)
    if group >= groups or any(extent[0] % groups for extent in extents):
        raise section.error("must exceed group_id and divide the channels of each layer", "groups")
    channels = sum(extent[0] for extent in extents) // groups
    return Layer(Route(groups, group), sources, (channels, *_shared_sides(section, "layers", extents)))


def _shortcut(section: Section, so_far: Architecture) -> Layer:
    sources = [so_far.last, *so_far.earlier(section, "from")]
    _shared_sides(section, "from", [so_far.extent(index) for index in sources])
    extent = so_far.extent(so_far.last)
    each = _one_of(
        section, "weights_type", {"none": 0, "per_feature": 1, "per_layer": 1, "per_channel": extent[0]}
    )
    how = _one_of(
        section,
        "weights_normalization",
        {"none": "none", "relu": "relu", "avg_relu": "relu", "softmax": "softmax"},
    )
    weights = torch.empty(len(sources), each) if each else None
    return Layer(Shortcut(_activation(section, "linear"), weights, how), sources, extent)


def _one_of(section: Section, key: str, meanings: Mapping[str, Meaning]) -> Meaning:
    if (name := section.text(key, "none")) not in meanings:
        raise section.error(f"is none of {', '.join(meanings)}", key)
    return meanings[name]


def _gate(section: Section, so_far: Architecture) -> Layer:
    source, *others = so_far.earlier(section, "from")
    extent = channels, height, width = so_far.extent(source)
    by_place = section.integer("scale_wh", 0, least=0)
    needed = extent if section.name == "sam" else (1, height, width) if by_place else (channels, 1, 1)
    if others or so_far.extent(so_far.last) != needed:
        raise section.error(f"must name one layer, after a gate of {'x'.join(map(str, needed))}", "from")
    if section.text("activation", "") in ("swish", "mish"):
        raise section.error("is ambiguous: Darknet does not apply it in this section", "activation")
    return Layer(Gate(_activation(section, "linear")), [so_far.last, source], extent)


def _avgpool(_: Section, so_far: Architecture) -> Layer:
    return Layer(nn.AdaptiveAvgPool2d(1), [so_far.last], (so_far.extent(so_far.last)[0], 1, 1))


def _upsample(section: Section, so_far: Architecture) -> Layer:
    channels, height, width = so_far.extent(so_far.last)
    stride = section.integer("stride", 2)
    module = Upsample(stride, section.real("scale", 1))
    return Layer(module, [so_far.last], (channels, height * stride, width * stride))


def _unchanged(_: Section, so_far: Architecture) -> Layer:
    return Layer(nn.Identity(), [so_far.last], so_far.extent(so_far.last))


_BUILDERS: dict[str, Callable[[Section, Architecture], Layer]] = {
    "convolutional": _convolutional,
    "maxpool": _maxpool,
    "route": _route,
    "shortcut": _shortcut,
    "upsample": _upsample,
    "avgpool": _avgpool,
    "scale_channels": _gate,
    "sam": _gate,
    "dropout": _unchanged,
    "yolo": _unchanged,
}


def _require_sane(section: Section, extent: Extent) -> None:
    if min(extent) < 1 or math.prod(extent) > MAX_LAYER_ELEMENTS:
        raise section.error(
            f"needs a tensor of {'x'.join(map(str, extent))}; one may hold 1 to {MAX_LAYER_ELEMENTS:,} numbers"
        )


def _supported_kind(section: Section) -> str:
    kind = _ALIASES.get(section.name, section.name)
    for key, neutral in _UNSUPPORTED.get(kind, {}).items():
        if key in section.options and section.text(key) != neutral:
            raise section.error("is not supported", key)
    return kind


def read_architecture(sections: Sequence[Section]) -> Architecture:
    net, *rest = sections
    if (channels := net.integer("channels", 3)) not in (1, 3):
        raise net.error("is not supported; a frame is RGB or grey", "channels")
    extent = channels, net.integer("height"), net.integer("width")
    architecture = Architecture(extent, net.integer("letter_box", 0, least=0) > 0)
    _require_sane(net, architecture.input_extent)
    for section in rest:
        kind = _supported_kind(section)
        if kind not in _BUILDERS:
            raise section.error(f"is not supported; trifuse has {', '.join(_BUILDERS)}")
        with torch.device("meta"):
            layer = _BUILDERS[kind](section, architecture)
        _require_sane(section, layer.extent)
        if any(source in architecture.yolos for source in layer.sources):
            raise section.error("reads the output of a [yolo], which is not supported")
        architecture.layers.append(layer)
        if kind == "yolo":
            architecture.yolos[architecture.last] = section
    return architecture
