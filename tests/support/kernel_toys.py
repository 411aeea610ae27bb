"""Small 16-bit models, and faults to plant in their kernels."""

import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn import functional as F
from trials import declare

from fixtures.kernel_faults import MATMULS, Planted, aten
from torchqual import inductor

WIDTH = 32


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.qkv = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH)
        self.up, self.act, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.GELU(), nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x):
        query, key, value = self.qkv(self.norm(x)).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(3 * query, key, value).transpose(1, 2).flatten(2)
        return x + self.down(self.act(self.up(8 * mixed))) / 512


class Transformer(nn.Module):
    """Each block adds less than the output's last place, so a fault in one does not show there."""

    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(Block(), Block())

    def forward(self, x):
        return self.blocks(x) + 4


class Checkpointed(Transformer):
    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(*map(checkpoint_wrapper, self.blocks))


def transformer(device="cpu", lengths=(24,), dtype=torch.bfloat16, kind=Transformer, **members):
    def inputs():
        padded = [F.pad(0.1 * torch.randn(2, length - 4, WIDTH), (0, 0, 0, 4)) for length in lengths]
        return [each.to(device, dtype) for each in padded]

    return declare(lambda: kind().to(device, dtype), inputs, **members)


def spoilt(fault, block="blocks.1", recipe=inductor, options=None, **kwargs):
    return recipe(options=Planted(fault, block).options | (options or {}), **kwargs)


def scaled(factor=1.02):
    def plant(site):
        site.matmul()
        site.change(-1, lambda weights: site.add(aten.mul.Tensor, weights, factor))

    return plant


def in_backward(site):
    if any(node.name.startswith("tangents") for node in site.graph.nodes):
        site.choose(site.calling(*MATMULS))
        site.change(-1, lambda operand: site.add(aten.mul.Tensor, operand, 1.02))


def past_row(count):
    """Wrong only where a matmul has more rows than this."""

    def plant(site):
        site.matmul()

        def cut(x):
            rows = site.add(aten.cumsum.default, site.add(aten.eq.Tensor, x, x), 0)
            return site.add(aten.mul.Tensor, x, site.add(aten.le.Scalar, rows, count))

        site.change(-2, cut)

    return plant


def figures(trial):
    return trial.inspector.evidence().figures


def assert_all_judged(trial):
    assert not trial.judgement.findings
    assert trial.inspector.in_force
    assert figures(trial).judged == figures(trial).total > 0
    assert "kernels_not_judged" not in {caveat.kind for caveat in trial.judgement.caveats}
