"""Recurrent video matting: fp16, channels-last, with each frame's alpha feeding the next."""

import torch
from torch import Tensor, nn

from fixtures.clip import read_frames
from fixtures.matting.network import load_matting
from fixtures.matting.pipeline import FRAMES, SIDES, matte_clip
from torchqual import Bounds, Qualification, Sweep, aoti, inductor


class Matting(Qualification):
    variants = {"aoti": aoti(), "max-autotune": inductor(mode="max-autotune")}
    bounds = Bounds(mean=0.002, p99=0.02)
    sweep = Sweep(sizes={"frames": (1, FRAMES)}, axes={0: {0: "frames"}}, layouts=["channels_last"], examples=4)

    def model(self, device: torch.device) -> nn.Module:
        return load_matting(device)

    def inputs(self, device: torch.device) -> list[Tensor]:
        side = SIDES[self.options["size"]]
        return [read_frames(self.options["clip"], FRAMES, (side, side)).to(device)]

    def run(self, model: nn.Module, frames: Tensor) -> Tensor:
        return matte_clip(model, frames)
