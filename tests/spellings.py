"""One block, written in each of the ways that people write it."""

import warnings
from dataclasses import dataclass, fields

import torch
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

CHANNELS, THETA, PHI, VALUES = 4, 3, 2, 5

CHOICES = {
    "mode": ["concatenation"] * 3 + ["dot"],
    "dimensions": [1, 2, 3],
    "channels_last": [False, True],
    "embedding": ["conv", "linear", "einsum", "one layer"],
    "pooling": ["none", "max after", "max before", "mean after", "queries too"],
    "layout": ["bcqk", "bckq", "bqkc", "bkqc", "bqck"],
    "repeat": ["expand", "repeat", "tile", "expand_as", "broadcast", "flat", "interleave"],
    "projection": ["conv", "conv1d", "linear", "matmul", "einsum", "sum", "halves", "halves after repeat"],
    "keys_first": [False, True],
    "bias": [False, True],
    "relu": ["relu", "in place", "clamp", "maximum"],
    "divisor": ["keys", "queries", "constant", "reciprocal", "root", "numel"],
    "divide": ["map", "result", "values", "before relu", "never"],
    "product": ["matmul", "bmm", "transposed", "einsum", "sum", "mean"],
}


@dataclass(frozen=True)
class Spelling:
    mode: str = "concatenation"
    dimensions: int = 2
    channels_last: bool = False
    embedding: str = "conv"
    pooling: str = "none"
    layout: str = "bcqk"
    repeat: str = "repeat"
    projection: str = "conv"
    keys_first: bool = False
    bias: bool = False
    relu: str = "relu"
    divisor: str = "keys"
    divide: str = "map"
    product: str = "matmul"

    def shape(self, batch, sides):
        space = sides[: self.dimensions]
        return (batch, *space, CHANNELS) if self.channels_last else (batch, CHANNELS, *space)


spellings = st.builds(Spelling, **{each.name: st.sampled_from(CHOICES[each.name]) for each in fields(Spelling)})


def turned(tensor, have, want):
    return tensor.permute([have.index(axis) for axis in want])


class Spelled(nn.Module):
    """Gives the block's own contribution, as batch x queries x values."""

    def __init__(self, spelling):
        super().__init__()
        self.s = spelling
        self.widths = [THETA, THETA if spelling.mode == "dot" else PHI, VALUES]
        self.embed = nn.ModuleList(nn.Linear(CHANNELS, width, spelling.bias) for width in self.widths)
        self.all = nn.Linear(CHANNELS, sum(self.widths), spelling.bias)
        self.w = nn.Linear(THETA + PHI, 1, spelling.bias)

    def embedded(self, index, x):
        """Channels first, in and out."""
        s, layer = self.s, self.all if self.s.embedding == "one layer" else self.embed[index]
        if s.embedding == "linear":
            return layer(x.movedim(1, x.ndim - 1)).movedim(x.ndim - 1, 1)
        if s.embedding == "einsum":
            space = "xyz"[: s.dimensions]
            return torch.einsum(f"oc,bc{space}->bo{space}", layer.weight, x)
        kernel = layer.weight.reshape(*layer.weight.shape, *[1] * s.dimensions)
        y = getattr(functional, f"conv{s.dimensions}d")(x, kernel, layer.bias)
        return y.split(self.widths, 1)[index] if s.embedding == "one layer" else y

    def sides(self, x):
        s = self.s
        pool = getattr(functional, f"{'avg' if s.pooling == 'mean after' else 'max'}_pool{s.dimensions}d")
        theta = self.embedded(0, x)
        phi, g = (self.embedded(index, pool(x, 2) if s.pooling == "max before" else x) for index in (1, 2))
        if s.pooling in ("max after", "mean after", "queries too"):
            phi, g = pool(phi, 2), pool(g, 2)
        theta = pool(theta, 3, 2, 1) if s.pooling == "queries too" else theta
        return theta.flatten(2), phi.view(x.size(0), self.widths[1], -1), g.flatten(2)

    def repeated(self, theta, phi):
        """Both in the spelling's layout."""
        s, queries, keys = self.s, theta.size(2), phi.size(2)
        if s.repeat in ("flat", "interleave"):
            if s.repeat == "flat":
                theta = theta[..., None].expand(-1, -1, -1, keys).flatten(2)
            else:
                theta = theta.repeat_interleave(keys, 2)
            both = theta, phi.repeat(1, 1, queries)
            return [turned(each.view(*each.shape[:2], queries, keys), "bcqk", s.layout) for each in both]
        theta, phi = turned(theta[..., None], "bcqk", s.layout), turned(phi[:, :, None], "bcqk", s.layout)
        counts = [[many if axis == own else 1 for axis in s.layout] for own, many in (("k", keys), ("q", queries))]
        if s.repeat in ("repeat", "tile"):
            return [getattr(each, s.repeat)(times) for each, times in zip((theta, phi), counts, strict=True)]
        lengths = {"b": theta.size(0), "q": queries, "k": keys}
        shapes = [[lengths.get(axis, width) for axis in s.layout] for width in (THETA, PHI)]
        if s.repeat == "expand":
            return theta.expand(-1, *shapes[0][1:]), phi.expand(-1, *shapes[1][1:])
        if s.repeat == "expand_as":
            return theta.expand_as(theta.expand(shapes[0])), phi.expand_as(phi.repeat(counts[1]))
        return theta.broadcast_to(shapes[0]), phi.broadcast_to(shapes[1])

    def affinity(self, theta, phi):
        """Before the ReLU, and in the layout without its channels."""
        s, w, bias = self.s, self.w.weight, self.w.bias
        pairs, c = s.layout.replace("c", ""), s.layout.index("c")
        if s.mode == "dot":
            if s.projection == "sum":
                return turned((theta[..., None] * phi[:, :, None]).sum(1), "bqk", pairs)
            if s.projection == "einsum":
                return torch.einsum(f"bcq,bck->{pairs}", theta, phi)
            return theta.transpose(1, 2) @ phi if pairs == "bqk" else torch.bmm(phi.transpose(1, 2), theta)
        if s.projection == "halves":
            a, b = functional.linear(theta.transpose(1, 2), w[:, :THETA], bias), w[:, THETA:] @ phi
            return a + b if pairs == "bqk" else b.transpose(1, 2) + a.transpose(1, 2)
        parts = self.repeated(theta, phi)
        if s.projection == "halves after repeat":
            theta, phi = (each.movedim(c, 3) for each in parts)
            return (functional.linear(theta, w[:, :THETA], bias) - functional.linear(phi, -w[:, THETA:]))[..., 0]
        both = torch.cat(parts[::-1] if s.keys_first else parts, c)
        if s.projection == "conv":
            return functional.conv2d(both.movedim(c, 1), w[..., None, None], bias).squeeze(1)
        if s.projection == "conv1d":
            both = both.movedim(c, 1)
            return functional.conv1d(both.flatten(2), w[..., None], bias).view(-1, *both.shape[2:])
        if s.projection == "linear":
            return self.w(both.movedim(c, 3)).squeeze(3)
        if s.projection == "matmul":
            z = both.movedim(c, 3) @ w[0]
        elif s.projection == "einsum":
            z = torch.einsum(f"{s.layout},c->{pairs}", both, w[0])
        else:
            z = (both * w.view([-1 if axis == "c" else 1 for axis in s.layout])).sum(c)
        return z + bias if s.bias else z

    def forward(self, x):
        s = self.s
        theta, phi, g = self.sides(x.movedim(x.ndim - 1, 1) if s.channels_last else x)
        f, pairs = self.affinity(theta, phi), s.layout.replace("c", "")
        keys, queries = (f.size(pairs.index(axis)) for axis in "kq")

        def divided(tensor, place):
            if s.divide != place:
                return tensor
            if s.divisor == "reciprocal":
                return (1.0 / keys) * tensor
            counts = {"keys": keys, "queries": queries, "constant": 7, "root": keys**0.5, "numel": f.numel()}
            return tensor / counts[s.divisor]

        f = divided(f, "before relu")
        if s.mode == "concatenation":
            f = {
                "relu": torch.relu,
                "in place": torch.relu_,
                "clamp": lambda z: z.clamp(min=0),
                "maximum": lambda z: torch.maximum(z, torch.zeros(())),
            }[s.relu](f)
        f, g = divided(f, "map"), divided(g, "values")
        if s.product == "einsum":
            y = torch.einsum(f"{pairs},bck->bqc", f, g)
        elif s.product == "transposed":
            y = (g @ turned(f, pairs, "bkq")).transpose(1, 2)
        elif s.product in ("sum", "mean"):
            y = getattr(turned(f, pairs, "bqk")[..., None] * g.transpose(1, 2)[:, None], s.product)(2)
        else:
            y = getattr(torch, s.product)(turned(f, pairs, "bqk"), g.transpose(1, 2))
        return divided(y, "result")


def write_onnx(module, x, path, *, dynamo, dynamic_axes=(), opset=18):
    if dynamo:
        options = {"dynamic_shapes": (dict.fromkeys(dynamic_axes, torch.export.Dim.DYNAMIC),), "verbose": False}
    else:
        options = {"dynamic_axes": {"x": {axis: f"axis{axis}" for axis in dynamic_axes}}}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        names = {"input_names": ["x"], "output_names": ["output"]}
        torch.onnx.export(module, (x,), path, dynamo=dynamo, opset_version=opset, **names, **options)
    return path
