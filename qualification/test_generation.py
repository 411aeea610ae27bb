"""Greedy generation with a static cache and CUDA graphs: one graph for the prompt, and one for each further token."""

from typing import Any

import torch
from torch import Tensor

from fixtures.language_model import answer, load_language_model, prompts
from torchqual import Qualification, inductor


class Generation(Qualification):
    variants = {"graphs": inductor(mode="reduce-overhead", fullgraph=True, dynamic=False)}

    def model(self, device: torch.device) -> Any:
        return load_language_model(self.options, device)

    def inputs(self, device: torch.device) -> list[dict[str, Tensor]]:
        return prompts(self.options, device)

    def run(self, model: Any, **prompt: Tensor) -> Tensor:
        return answer(self.options, model, prompt)
