"""Pretrained models of different families, on real inputs."""

import importlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from skimage import data, transform
from torch import Tensor, nn

from torchqual.declare.declaration import Declaration

TEXT = "A compiled model is only worth shipping if it gives the answers of the eager one, to within rounding. " * 2


def photo(side: int) -> Tensor:
    pixels = transform.resize(data.astronaut(), (side, side))
    return torch.from_numpy(2 * pixels - 1).permute(2, 0, 1)[None].contiguous()


def tokens(name: str) -> Tensor:
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt").input_ids


def chirp(name: str) -> Tensor:
    from transformers import AutoFeatureExtractor

    sound = (torch.linspace(0, 5, 80_000).square() * 900).sin().numpy()
    return AutoFeatureExtractor.from_pretrained(name)(sound, sampling_rate=16_000, return_tensors="pt").input_features


@dataclass(frozen=True)
class Family:
    loader: str
    sample: Callable[[str], Tensor]
    call: Callable[[Any, Tensor], Tensor]


MODELS = {
    "microsoft/resnet-50": Family(
        "transformers.AutoModelForImageClassification", lambda _: photo(224), lambda model, x: model(x).logits
    ),
    "facebook/dinov2-small": Family("transformers.AutoModel", lambda _: photo(224), lambda model, x: model(x)[0]),
    "distilbert/distilgpt2": Family(
        "transformers.AutoModelForCausalLM", tokens, lambda model, x: model(x, use_cache=False).logits
    ),
    "google-t5/t5-small": Family("transformers.T5EncoderModel", tokens, lambda model, x: model(x)[0]),
    "openai/whisper-tiny": Family("transformers.AutoModel", chirp, lambda model, x: model.encoder(x)[0]),
    "stabilityai/sd-vae-ft-mse": Family(
        "diffusers.AutoencoderKL", lambda _: photo(64), lambda model, x: model.encode(x).latent_dist.mean
    ),
}


class Wrapped(nn.Module):
    def __init__(self, inner: nn.Module, call: Callable[[Any, Tensor], Tensor]) -> None:
        super().__init__()
        self.inner, self.call = inner, call

    def forward(self, x: Tensor) -> Tensor:
        return self.call(self.inner, x)


def pretrained(name: str, dtype: torch.dtype, families: Mapping[str, Family] = MODELS) -> type[Declaration]:
    family = families[name]
    library, _, loader = family.loader.partition(".")
    sample = family.sample(name)

    class Pretrained(Declaration):
        def model(self, device: torch.device) -> nn.Module:
            inner = getattr(importlib.import_module(library), loader).from_pretrained(name)
            return Wrapped(inner, family.call).to(device, dtype).eval()

        def inputs(self, device: torch.device) -> list[Tensor]:
            return [sample.to(device, dtype if sample.is_floating_point() else sample.dtype)]

    return Pretrained
