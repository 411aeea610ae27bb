"""The model of the start-up gate's tests. They all use the same weights, so that its package is built once."""

import os

import torch
from torch import nn

WEIGHT_BYTES = (64 + 8 + 8 + 8) * 4 + 8 * 8
MASK = torch.tensor([0.0] * 6 + [-torch.inf] * 2)
INPUTS = [(torch.full((2, 8), 0.5), MASK), (torch.linspace(-1, 1, 16).view(2, 8), MASK.flip(0))]


def service_model(fault=None):
    class Tied(nn.Module):  # local, as in a service's main script: the worker cannot import it
        def __init__(self):
            super().__init__()
            self.first, self.second = nn.Linear(8, 8), nn.Linear(8, 8)
            self.second.weight = self.first.weight
            self.register_buffer("order", torch.arange(8).flip(0))
            self.register_buffer("seen", torch.ones(8))
            self.calls = 0

        def forward(self, x, mask):
            if fault == "abort":
                os.abort()
            if fault == "counts":
                self.calls += 1
            self.seen += x.sum(0)
            gain = self.calls or 1
            return (self.second(self.first(x))[:, self.order] * gain + mask).softmax(-1)

    torch.manual_seed(0)
    return Tied().eval()
