"""Wan's 3D VAE in channels-last layout: decode, encode, and encode for reference images of any size."""

from typing import Any

import torch
from torch import Tensor

from fixtures.video_vae import clips, latents, load_vae, reference_images
from torchqual import Qualification, Sweep, vae3d


class WanVAE(Qualification):
    def model(self, device: torch.device) -> Any:
        return load_vae(self.options, device)


class VAEDecode(WanVAE):
    variants = {"static": vae3d()}
    target = "decode"
    carried_caches = ("folder",)

    def inputs(self, device: torch.device) -> list[Tensor]:
        return latents(self.options, device)

    def run(self, model: Any, latent: Tensor) -> Tensor:
        return model.decode(latent).sample


class VAEEncode(WanVAE):
    variants = {"static": vae3d()}
    target = "encode"

    def inputs(self, device: torch.device) -> list[Tensor]:
        return clips(self.options, device)

    def run(self, model: Any, video: Tensor) -> dict[str, Tensor]:
        distribution = model.encode(video).latent_dist
        return {"mean": distribution.mean, "logvar": distribution.logvar}


class VAEDynamicEncode(VAEEncode):
    variants = {"dynamic": vae3d(dynamic_encode=True)}
    sweep = Sweep(
        sizes={"height": range(32, 257, 8), "width": range(32, 257, 8)},
        axes={0: {3: "height", 4: "width"}},
        examples=4,
        recompiles=1,
    )

    def inputs(self, device: torch.device) -> list[Tensor]:
        return reference_images(self.options, device)
