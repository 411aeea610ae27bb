"""As many calls as the option `calls` says, with 32 MiB of output each."""

import torch
from torch import Tensor, nn

from torchqual import Qualification, inductor


class Calls(Qualification):
    variants = {"jit": inductor()}

    def model(self, device: torch.device) -> nn.Module:
        return nn.Sequential(nn.Linear(4, 4096), nn.Tanh()).to(device).eval()

    def inputs(self, device: torch.device) -> list[Tensor]:
        return [torch.randn(2048, 4, device=device) for _ in range(self.options["calls"])]
