"""The models in tests/stored/0.1.0.tar.xz. Its pickles name this module and these classes, so they must stay."""

import torch
from torch import nn


def filled(module):
    """Weights that depend on no random number generator."""
    with torch.no_grad():
        for weight in module.parameters():
            weight.copy_(torch.linspace(-1, 1, weight.numel()).view_as(weight))
    return module.eval()


def rows(count):
    return torch.linspace(-2, 2, 4 * count).view(count, 4)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.label = nn.Linear(4, 4), "kept"
        filled(self)

    def forward(self, x):
        return self.decode(x)

    def decode(self, x):
        return self.linear(x).relu()


def doubled(x):
    return 2 * x


class Autoencoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.down, self.up = nn.Conv3d(2, 2, 1), nn.Conv3d(2, 2, 1)
        filled(self)

    def encode(self, video):
        return self.down(video)

    def decode(self, latents):
        return self.up(latents)


class Trained(nn.Module):
    def __init__(self):
        from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

        super().__init__()
        self.blocks = nn.Sequential(checkpoint_wrapper(Net()))

    def forward(self, x):
        return self.blocks(x)
