"""Four variants of a small encoder."""

import torch
from torch import Tensor, nn

from torchqual import Example, Qualification, aoti, inductor


class Small(Qualification):
    variants = {
        "jit": inductor(),
        "dynamic": inductor(dynamic=True),
        "tuned": inductor(mode="max-autotune-no-cudagraphs"),
        "package": aoti(),
    }

    def model(self, device: torch.device) -> nn.Module:
        return nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.LayerNorm(256), nn.Linear(256, 10)).to(device).eval()

    def inputs(self, device: torch.device) -> list[Tensor]:
        return [torch.randn(32, 64, device=device) for _ in range(3)]


if __name__ == "__main__":
    small, device = Small(), torch.device("cuda" if torch.cuda.is_available() else "cpu")
    with torch.no_grad():
        for variant in small.variants.values():
            torch.manual_seed(0)
            eager, inputs = small.model(device), small.inputs(device)
            compiled = variant(eager, Example((inputs[0],)))
            print([float((compiled(x) - eager(x)).abs().max()) for x in inputs])
