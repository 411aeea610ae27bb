"""A language model of 8B parameters in bf16, with seeded weights, on four prompts of 2,048 tokens. It needs a GPU."""

import os
from typing import Any

import torch
from torch import Tensor

from torchqual import Qualification, inductor


class Large(Qualification):
    variants = {"jit": inductor()}
    kernels = not os.environ.get("WITHOUT_KERNELS")

    def model(self, device: torch.device) -> Any:
        import transformers

        sizes = transformers.LlamaConfig(vocab_size=128256, intermediate_size=14336, num_key_value_heads=8)
        with device:
            return transformers.AutoModelForCausalLM.from_config(sizes, dtype=torch.bfloat16).eval()

    def inputs(self, device: torch.device) -> list[Tensor]:
        return list(torch.randint(5, 30000, (4, 1, 2048), device=device))

    def run(self, model: Any, tokens: Tensor) -> Tensor:
        return model(tokens, use_cache=False).logits


if __name__ == "__main__":
    large, device = Large(), torch.device("cuda")
    with torch.no_grad():
        eager = large.model(device)
        compiled = torch.compile(eager)
        print([float((large.run(compiled, x) - large.run(eager, x)).abs().mean()) for x in large.inputs(device)])
