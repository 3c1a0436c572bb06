"""ResNet-50 with five non-local blocks, placed as in Wang et al. (arXiv:1711.07971): two in res3, three in res4.

    trifuse export examples.resnet50:make --weights trained.pth --input x=1x3x224x224 -o resnet.bundle

A new block is the identity, as in the paper. `seeded` has weights that make each block count, for a trial.
"""

from collections import OrderedDict

from torch import Tensor, nn

from trifuse.export.affinity import NonLocalBlock
from trifuse.tools.samples import with_seeded_weights


def conv_norm(inputs: int, outputs: int, kernel: int, stride: int = 1) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False), nn.BatchNorm2d(outputs)
    )


class Bottleneck(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self.branch = nn.Sequential(
            conv_norm(inputs, width, 1),
            nn.ReLU(),
            conv_norm(width, width, 3, stride),
            nn.ReLU(),
            conv_norm(width, 4 * width, 1),
        )
        self.shortcut = nn.Identity() if inputs == 4 * width else conv_norm(inputs, 4 * width, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        return (self.branch(x) + self.shortcut(x)).relu()


def stage(inputs: int, width: int, depth: int, stride: int, non_local: bool = False) -> nn.Module:
    layers: dict[str, nn.Module] = {}
    for index in range(depth):
        layers[f"residual{index}"] = Bottleneck(4 * width if index else inputs, width, 1 if index else stride)
        if non_local and index % 2 == 0:
            layers[f"non_local{index}"] = NonLocalBlock(4 * width, sub_sample=True)
    return nn.Sequential(OrderedDict(layers))


def make(classes: int = 1000) -> nn.Module:
    return nn.Sequential(
        OrderedDict(
            stem=nn.Sequential(conv_norm(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)),
            res2=stage(64, 64, 3, 1),
            res3=stage(256, 128, 4, 2, non_local=True),
            res4=stage(512, 256, 6, 2, non_local=True),
            res5=stage(1024, 512, 3, 2),
            head=nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(2048, classes)),
        )
    )


def seeded() -> nn.Module:
    network = with_seeded_weights(make())
    # A block's result grows with the square of its input, so five at full strength would overflow.
    for name, weight in network.state_dict().items():
        if name.endswith(("norm.weight", "branch.4.1.weight")):
            weight *= 0.2
    return network
