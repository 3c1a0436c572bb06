"""The non-local block (Wang et al., arXiv:1711.07971, equations 1 to 6)."""

from typing import Literal, get_args

import torch
from torch import Tensor, nn

Mode = Literal["concatenation", "dot_product", "embedded_gaussian", "gaussian"]

_LAYERS = {
    1: (nn.Conv1d, nn.MaxPool1d, nn.BatchNorm1d),
    2: (nn.Conv2d, nn.MaxPool2d, nn.BatchNorm2d),
    3: (nn.Conv3d, nn.MaxPool3d, nn.BatchNorm3d),
}


class NonLocalBlock(nn.Module):
    """z = W_z·y + x, where yᵢ = Σⱼ f(xᵢ, xⱼ)·g(xⱼ) / C, and by `mode`:

        concatenation       f = ReLU(wᵀ[θ(xᵢ), φ(xⱼ)])    C = the number of keys
        dot_product         f = θ(xᵢ)ᵀ·φ(xⱼ)               C = the number of keys
        embedded_gaussian   f = exp(θ(xᵢ)ᵀ·φ(xⱼ))          C = Σⱼ f
        gaussian            f = exp(xᵢᵀ·xⱼ)                C = Σⱼ f

    Takes and gives [batch, channels, *positions], with `dimensions` axes of positions. `sub_sample`
    max-pools the keys by two in space, not in time. As in the paper, a new block is the identity.
    """

    def __init__(
        self,
        channels: int,
        inner: int | None = None,
        *,
        dimensions: int = 2,
        sub_sample: bool = False,
        mode: Mode = "concatenation",
    ) -> None:
        super().__init__()
        if mode not in get_args(Mode):
            raise ValueError(f"mode: expected one of {', '.join(get_args(Mode))}, got {mode!r}")
        conv, max_pool, batch_norm = _LAYERS[dimensions]
        inner = inner or max(channels // 2, 1)
        self.mode = mode
        self.theta: nn.Module = nn.Identity() if mode == "gaussian" else conv(channels, inner, 1)
        self.phi: nn.Module = nn.Identity() if mode == "gaussian" else conv(channels, inner, 1)
        self.g = conv(channels, inner, 1)
        self.pool = max_pool((1, 2, 2)[-dimensions:]) if sub_sample else nn.Identity()
        if mode == "concatenation":
            self.w = nn.Conv2d(2 * inner, 1, 1, bias=False)
        self.w_z = conv(inner, channels, 1)
        self.norm = batch_norm(channels)
        nn.init.zeros_(self.norm.weight)

    def forward(self, x: Tensor) -> Tensor:
        theta = self.theta(x).flatten(2)  # [batch, inner, queries]
        phi = self.pool(self.phi(x)).flatten(2)  # [batch, inner, keys]
        g = self.pool(self.g(x)).flatten(2).transpose(1, 2)  # [batch, keys, inner]
        y = self._normalised_affinity(theta, phi) @ g
        z: Tensor = self.norm(self.w_z(y.transpose(1, 2).unflatten(2, x.shape[2:]))) + x
        return z

    def _normalised_affinity(self, theta: Tensor, phi: Tensor) -> Tensor:
        """f / C, as [batch, queries, keys]."""
        queries, keys = theta.shape[2], phi.shape[2]
        if self.mode == "concatenation":
            theta = theta.unsqueeze(3).expand(-1, -1, -1, keys)
            phi = phi.unsqueeze(2).expand(-1, -1, queries, -1)
            return torch.relu(self.w(torch.cat([theta, phi], dim=1))).squeeze(1) / keys
        dot = theta.transpose(1, 2) @ phi
        return dot / keys if self.mode == "dot_product" else dot.softmax(dim=2)
