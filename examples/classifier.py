"""A small classifier with a non-local block, as a factory for `trifuse export`."""

from torch import nn

from trifuse.export.affinity import NonLocalBlock


def make() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(3, 32, kernel_size=4, stride=4),
        nn.ReLU(),
        NonLocalBlock(32, sub_sample=True),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(32, 10),
    )
