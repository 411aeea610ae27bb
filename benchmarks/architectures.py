"""Architectures that no test uses, declared in the obvious way: in half precision, and with no bounds.

    pytest benchmarks/architectures.py -m "not benchmark" --qualify-strict --qualify-allow random_draws

Each has its published width and seeded weights. The deep ones are cut to a few layers. It needs timm.
Wav2Vec2 draws a random number for each layer even in `eval`, which earns it that caveat.
"""

from typing import Any

import diffusers
import timm
import torch
import transformers
from torch import Tensor

from fixtures.clip import read_frames
from torchqual import Qualification, inductor


def photos(side: int, device: torch.device) -> Tensor:
    return (read_frames(None, 2, (side, side)).to(device) / 127.5 - 1).half()


def padded_text(device: torch.device) -> dict[str, Tensor]:
    mask = torch.arange(96, device=device) < torch.tensor([[96], [41], [7]], device=device)
    return {"input_ids": torch.randint(5, 30000, mask.shape, device=device) * mask, "attention_mask": mask.long()}


class Compiled:
    variants: Any = {"jit": inductor()}


class Text(Compiled):
    def inputs(self, device: torch.device) -> list[Any]:
        return [padded_text(device)]


class Qwen3(Text, Qualification):
    def model(self, device: torch.device) -> Any:
        config = transformers.Qwen3Config(hidden_size=1024, intermediate_size=3072, num_hidden_layers=3)
        with device:
            return transformers.Qwen3ForCausalLM(config).bfloat16().eval()


class Qwen3Moe(Text, Qualification):
    def model(self, device: torch.device) -> Any:
        with device:
            return transformers.Qwen3MoeForCausalLM(transformers.Qwen3MoeConfig(num_hidden_layers=2)).bfloat16().eval()


class Gemma3(Text, Qualification):
    def model(self, device: torch.device) -> Any:
        layers = ["sliding_attention", "full_attention"]
        config = transformers.Gemma3TextConfig(num_hidden_layers=2, layer_types=layers, sliding_window=32)
        with device:
            return transformers.Gemma3ForCausalLM(config).bfloat16().eval()


class ModernBert(Text, Qualification):
    def model(self, device: torch.device) -> Any:
        config = transformers.ModernBertConfig(num_hidden_layers=4)
        return transformers.ModernBertForMaskedLM(config).to(device).bfloat16().eval()


class Deberta(Text, Qualification):
    def model(self, device: torch.device) -> Any:
        config = transformers.DebertaV2Config(
            num_hidden_layers=2, relative_attention=True, position_buckets=256, pos_att_type=["p2c", "c2p"]
        )
        return transformers.DebertaV2ForTokenClassification(config).to(device).half().eval()


class Clip(Compiled, Qualification):
    def model(self, device: torch.device) -> Any:
        tower = {"num_hidden_layers": 2}
        config = transformers.CLIPConfig(text_config=tower, vision_config=tower)
        return transformers.CLIPModel(config).to(device).half().eval()

    def inputs(self, device: torch.device) -> list[Any]:
        text = {name: each[:, :77] for name, each in padded_text(device).items()}
        return [{**text, "pixel_values": photos(224, device)}]


class Wav2Vec2(Compiled, Qualification):
    def model(self, device: torch.device) -> Any:
        return transformers.Wav2Vec2ForCTC(transformers.Wav2Vec2Config(num_hidden_layers=2)).to(device).half().eval()

    def inputs(self, device: torch.device) -> list[Any]:
        chirp = torch.linspace(0, 100, 32000, device=device).square().sin()
        return [torch.stack([chirp, chirp * (torch.arange(32000, device=device) < 9000)]).half()]

    def run(self, model: Any, sound: Tensor) -> Tensor:
        return model(sound).logits.argmax(-1)


class Segformer(Compiled, Qualification):
    def model(self, device: torch.device) -> Any:
        config = transformers.SegformerConfig(depths=[1, 1, 1, 1], num_labels=150)
        return transformers.SegformerForSemanticSegmentation(config).to(device).half().eval()

    def inputs(self, device: torch.device) -> list[Any]:
        return [photos(512, device)]

    def run(self, model: Any, images: Tensor) -> Tensor:
        return model(images).logits.argmax(1)


class Images(Compiled):
    def inputs(self, device: torch.device) -> list[Any]:
        return [photos(224, device)]


class ConvNextV2(Images, Qualification):
    def model(self, device: torch.device) -> Any:
        return timm.create_model("convnextv2_tiny", depths=(1, 1, 2, 1)).to(device).half().eval()


class Swin(Images, Qualification):
    def model(self, device: torch.device) -> Any:
        return timm.create_model("swin_tiny_patch4_window7_224", depths=(2, 2, 2, 1)).to(device).half().eval()


class MobileNetV4(Images, Qualification):
    def model(self, device: torch.device) -> Any:
        return timm.create_model("mobilenetv4_conv_small").to(device).half().eval()


class Flux(Compiled, Qualification):
    def model(self, device: torch.device) -> Any:
        with device:
            return diffusers.FluxTransformer2DModel(num_layers=1, num_single_layers=1).bfloat16().eval()

    def inputs(self, device: torch.device) -> list[Any]:
        with device:
            places = torch.cartesian_prod(torch.zeros(1), torch.arange(32.0), torch.arange(32.0))
            call = {
                "hidden_states": torch.randn(1, 1024, 64),
                "encoder_hidden_states": torch.randn(1, 128, 4096),
                "pooled_projections": torch.randn(1, 768),
                "timestep": torch.tensor([0.7]),
                "img_ids": places,
                "txt_ids": torch.zeros(128, 3),
            }
        return [{name: each.bfloat16() for name, each in call.items()}]


class ConditionalUNet(Compiled, Qualification):
    def model(self, device: torch.device) -> Any:
        unet = diffusers.UNet2DConditionModel(
            block_out_channels=(320, 640),
            down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
            up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
            layers_per_block=1,
            cross_attention_dim=768,
        )
        return unet.to(device).half().eval()

    def inputs(self, device: torch.device) -> list[Any]:
        with device:
            return [(torch.randn(2, 4, 32, 32).half(), torch.tensor(981), torch.randn(2, 77, 768).half())]
