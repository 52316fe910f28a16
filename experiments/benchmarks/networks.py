"""CIFAR networks in PyTorch, with random weights, for timing: `--model=networks.py:wide_resnet_28_10`."""

import itertools

import torch
from torch import Tensor, nn


class _PreActivated(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.opening = nn.Sequential(nn.BatchNorm2d(inputs), nn.ReLU(inplace=True))
        self.branch = nn.Sequential(
            nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False),
            nn.BatchNorm2d(outputs),
            nn.ReLU(inplace=True),
            nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False),
        )
        self.projection = nn.Conv2d(inputs, outputs, 1, stride, bias=False) if inputs != outputs else None

    def forward(self, x: Tensor) -> Tensor:
        activated = self.opening(x)
        return torch.add(self.branch(activated), self.projection(activated) if self.projection else x)


def _network(stem: int, widths: tuple[int, ...], depth: int) -> nn.Module:
    torch.manual_seed(0)
    sizes = itertools.pairwise([stem, *(width for width in widths for _ in range(depth))])
    blocks = [
        _PreActivated(inputs, outputs, 2 if number and inputs != outputs else 1)
        for number, (inputs, outputs) in enumerate(sizes)
    ]
    head = [nn.BatchNorm2d(widths[-1]), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    return nn.Sequential(
        nn.Conv2d(3, stem, 3, 1, 1, bias=False), *blocks, *head, nn.Linear(widths[-1], 10)
    ).eval()


def preact_resnet_18() -> nn.Module:
    return _network(64, (64, 128, 256, 512), 2)


def wide_resnet_28_10() -> nn.Module:
    return _network(16, (160, 320, 640), 4)
