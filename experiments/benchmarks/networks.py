"""Networks in PyTorch, with random weights, for timing: `--model=networks.py:wide_resnet_28_10`."""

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


def net_a() -> nn.Module:
    """The small MNIST network of Wong and Kolter (2018)."""
    torch.manual_seed(0)
    convolutions = [nn.Conv2d(1, 16, 4, 2, 1), nn.ReLU(), nn.Conv2d(16, 32, 4, 2, 1), nn.ReLU()]
    return nn.Sequential(
        *convolutions, nn.Flatten(), nn.Linear(1568, 100), nn.ReLU(), nn.Linear(100, 10)
    ).eval()


class _TransformerBlock(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads, self.mix = heads, nn.Linear(width, width)
        self.project = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.project(x).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = nn.functional.scaled_dot_product_attention(query, key, value)
        x = x + self.mix(attended.transpose(1, 2).flatten(2))
        return torch.add(x, self.mlp(x))


class _VisionTransformer(nn.Module):
    def __init__(self, width: int, heads: int, depth: int) -> None:
        super().__init__()
        self.embed, self.positions = nn.Conv2d(3, width, 16, 16), nn.Parameter(0.02 * torch.randn(196, width))
        self.blocks = nn.Sequential(
            *(_TransformerBlock(width, heads) for _ in range(depth)), nn.LayerNorm(width)
        )
        self.head = nn.Linear(width, 1000)

    def forward(self, x: Tensor) -> Tensor:
        tokens = self.embed(x).flatten(2).transpose(1, 2) + self.positions
        logits: Tensor = self.head(self.blocks(tokens).mean(1))
        return logits


def vit_small() -> nn.Module:
    """ViT-S/16 for 224x224 images, with mean pooling."""
    torch.manual_seed(0)
    return _VisionTransformer(384, 6, 12).eval()
