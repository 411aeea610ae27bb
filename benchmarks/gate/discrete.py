"""Pretrained bf16 models whose outputs are discrete choices, and wrong choices that were no ties."""

import importlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from skimage import data, transform
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks.gate.pretrained import Wrapped, chirp, photo
from torchqual.declare.declaration import Declaration

NO_TIE = 4
"""A choice was no tie if its gap is this many times eager's largest distance from golden, among all the scores."""
Faults = Iterator[tuple[str, Tensor]]


@dataclass(frozen=True)
class Choosing:
    choose: Callable[[Tensor], Tensor]
    spoil: Callable[[Tensor, Tensor, float], Faults]
    """Is given the candidate's choices, golden's scores, and the least gap that is no tie."""


def _nearest(gaps: Tensor, least: float) -> Iterator[tuple[str, Tensor]]:
    """The flat places whose gaps only just count, which are the hardest to tell from ties."""
    order = gaps.flatten().masked_fill(gaps.flatten() < least, torch.inf).sort()
    places = order.indices[order.values.isfinite()]
    return ((f"{count} wrong", places[:count]) for count in (1, 16) if len(places) >= count)


def _wrong_ranks(chosen: Tensor, scores: Tensor, least: float) -> Faults:
    """The last entry of a row gives way to the best one that is clearly worse."""
    rows, scores = chosen.reshape(scores[..., 0].numel(), -1), scores.reshape(-1, scores.shape[-1])
    gaps = scores.topk(rows.shape[1]).values[:, -1:] - scores
    gaps, rivals = gaps.masked_fill(gaps < least, torch.inf).min(1)
    for name, places in _nearest(gaps, least):
        wrong = rows.clone()
        wrong[places, -1] = rivals[places]
        yield name, wrong.reshape(chosen.shape)
    yield "shifted by a row", rows.roll(1, 0).reshape(chosen.shape)


def _wrong_mask(chosen: Tensor, scores: Tensor, least: float) -> Faults:
    for name, places in _nearest(scores.abs(), least):
        yield name, chosen.flatten().index_put((places,), scores.flatten()[places] <= 0).reshape(chosen.shape)
    yield "shifted by one", chosen.roll(1, -1)


def _wrong_pixels(chosen: Tensor, scores: Tensor, least: float) -> Faults:
    for name, places in _nearest(scores, least + 2):
        darker = (scores.flatten()[places] - least - 1).to(torch.uint8)
        yield name, chosen.flatten().index_put((places,), darker).reshape(chosen.shape)
    yield "five grey levels too dark", chosen.clamp_min(5) - 5


LABELS = Choosing(lambda scores: scores.argmax(-1), _wrong_ranks)
TOP = Choosing(lambda scores: scores.topk(5).indices, _wrong_ranks)
MASK = Choosing(lambda scores: scores > 0, _wrong_mask)
PIXELS = Choosing(lambda scores: scores.round().to(torch.uint8), _wrong_pixels)


def crops(side: int) -> Tensor:
    photos = (data.astronaut(), data.chelsea(), data.coffee(), data.rocket())
    corners = [each[top : top + 200, left : left + 200] for each in photos for top in (0, 100) for left in (0, 200)]
    resized = [torch.from_numpy(2 * transform.resize(each, (side, side)) - 1) for each in corners]
    return torch.stack(resized).permute(0, 3, 1, 2).contiguous()


def sentences(name: str) -> Tensor:
    from transformers import AutoTokenizer

    ids = AutoTokenizer.from_pretrained(name)((nn.MultiheadAttention.forward.__doc__ or "")[:4000]).input_ids
    return torch.tensor(ids[:512]).reshape(32, 16)


def _similarities(model: Any, ids: Tensor) -> Tensor:
    words = F.normalize(model(ids)[0].flatten(0, 1), dim=-1)
    return words[:128] @ words[128:].T


def _likeness_to_the_centre(model: Any, image: Tensor) -> Tensor:
    patches = F.normalize(model(image)[0][0, 1:], dim=-1)
    return patches @ patches[100:132].T - 0.5


def _next_tokens(model: Any, features: Tensor) -> Tensor:
    ids = torch.arange(1000, 1064, device=features.device)[None]
    return model(features, decoder_input_ids=ids, use_cache=False).logits


@dataclass(frozen=True)
class Task:
    loader: str
    sample: Callable[[str], Tensor]
    scores: Callable[[Any, Tensor], Tensor]
    choosing: Choosing


TASKS = {
    "microsoft/resnet-50": Task(
        "transformers.AutoModelForImageClassification", lambda _: crops(128), lambda model, x: model(x).logits, TOP
    ),
    "sentence-transformers/all-MiniLM-L6-v2": Task("transformers.AutoModel", sentences, _similarities, TOP),
    "distilbert/distilgpt2": Task(
        "transformers.AutoModelForCausalLM", sentences, lambda model, x: model(x, use_cache=False).logits, LABELS
    ),
    "openai/whisper-tiny": Task("transformers.AutoModelForSpeechSeq2Seq", chirp, _next_tokens, LABELS),
    "facebook/dinov2-small": Task("transformers.AutoModel", lambda _: photo(224), _likeness_to_the_centre, MASK),
    "stabilityai/sd-vae-ft-mse": Task(
        "diffusers.AutoencoderKL",
        lambda _: F.pad(photo(8), (0, 0, 0, 0, 0, 1)),
        lambda model, x: (model.decode(x).sample / 2 + 0.5).clamp(0, 1) * 255,
        PIXELS,
    ),
}


def discrete(name: str) -> type[Declaration]:
    task = TASKS[name]
    library, _, loader = task.loader.partition(".")
    sample = task.sample(name)

    class Discrete(Declaration):
        def model(self, device: torch.device) -> nn.Module:
            inner = getattr(importlib.import_module(library), loader).from_pretrained(name)
            model = Wrapped(inner, lambda inner, x: task.choosing.choose(task.scores(inner, x)))
            return model.to(device, torch.bfloat16).eval()

        def inputs(self, device: torch.device) -> list[Tensor]:
            return [sample.to(device, torch.bfloat16 if sample.is_floating_point() else sample.dtype)]

        @torch.no_grad()
        def wrong_choices(self, chosen: Tensor, device: torch.device) -> Faults:
            inner: Any = self.model(device).inner
            (x,) = self.inputs(device)
            eager = task.scores(inner, x).cpu()
            golden = task.scores(inner.float(), x.float() if x.is_floating_point() else x).cpu()
            return task.choosing.spoil(chosen, golden, NO_TIE * float((eager - golden).abs().max()))

    return Discrete
