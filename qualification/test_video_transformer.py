"""Wan's transformer inside its sampler: a landscape and a portrait package on one copy of the weights."""

from typing import Any

import torch
from torch import Tensor
from torch.export import Dim

from fixtures.video_transformer import LEAST_FRAMES, MOST_FRAMES, load_transformer, requests, sample
from torchqual import TUNED, Qualification, buckets, fp8, orientations

FRAMES = {"hidden_states": {2: Dim("frames", min=LEAST_FRAMES, max=MOST_FRAMES)}}
PACKAGES = buckets(orientations("hidden_states"), FRAMES)
TUNED_PACKAGES = buckets(orientations("hidden_states"), FRAMES, TUNED)


class VideoTransformer(Qualification):
    variants = {"bf16": PACKAGES, "fp8": fp8(PACKAGES), "fp8-tuned": fp8(TUNED_PACKAGES)}

    def model(self, device: torch.device) -> Any:
        return load_transformer(self.options, device)

    def inputs(self, device: torch.device) -> list[tuple[Tensor]]:
        return requests(self.options, device)

    def run(self, model: Any, noise: Tensor) -> Tensor:
        return sample(self.options, model, noise)
