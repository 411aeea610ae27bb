"""Small VAEs for the tests of `vae3d`."""

import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend

SIZE = (8, 12)
SMOKE = {"size": "smoke"}


class Posterior:
    def __init__(self, parameters):
        self.mean, self.logvar = parameters.chunk(2, dim=1)


class PublicVae(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.down = nn.Conv3d(3, 4, (1, 2, 2), stride=(1, 2, 2))
        self.up = nn.ConvTranspose3d(2, 3, (1, 2, 2), stride=(1, 2, 2))

    def encode(self, video):
        return Posterior(self.down(video))

    def decode(self, latent):
        return self.up(latent)


class Vae(PublicVae):
    def encode(self, video):
        return Posterior(self._encode(video))

    def decode(self, latent):
        return self._decode(latent)

    def _encode(self, video):
        return self.down(video)

    def _decode(self, latent):
        return self.up(latent)


class Graphs(CompileCounterWithBackend):
    """A real backend that keeps the video each graph was traced with."""

    def __init__(self):
        super().__init__("eager")
        self.videos = []

    def __call__(self, graph, inputs):
        traced = [node.meta["example_value"] for node in graph.graph.find_nodes(op="placeholder")]
        self.videos += [each for each in traced if getattr(each, "ndim", 0) == 5 and not isinstance(each, nn.Parameter)]
        return super().__call__(graph, inputs)


def video(frames=1, size=SIZE):
    return torch.randn(1, 3, frames, *size)


def latent(frames=1):
    return torch.randn(1, 2, frames, 4, 6)


def channels_last(tensor):
    return tensor.stride(1) == 1 and tensor.is_contiguous(memory_format=torch.channels_last_3d)
