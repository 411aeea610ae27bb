"""Small programs drawn by Hypothesis. Every step is continuous, so that a correct compile differs only by rounding."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import hypothesis
import torch
from hypothesis import strategies as st
from torch import Tensor
from torch.nn import functional as F

from torchqual.declare.declaration import Declaration

# x and y have one shape.
STEPS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "add": torch.add,
    "subtract": torch.sub,
    "multiply": torch.mul,
    "divide": lambda x, y: x / (1 + y.abs()),
    "maximum": torch.maximum,
    "lerp": lambda x, y: torch.lerp(x, y, 0.3),
    "scale": lambda x, y: x * 0.37 + 1.1,
    "square": lambda x, y: x.square(),
    "gelu": lambda x, y: F.gelu(x),
    "silu": lambda x, y: F.silu(x),
    "tanh": lambda x, y: x.tanh(),
    "sin": lambda x, y: x.sin(),
    "exp": lambda x, y: (-x.abs()).exp(),
    "log1p": lambda x, y: x.abs().log1p(),
    "rsqrt": lambda x, y: (x.square() + 0.5).rsqrt(),
    "softmax": lambda x, y: x.softmax(-1),
    "log_softmax": lambda x, y: x.log_softmax(0),
    "layer_norm": lambda x, y: F.layer_norm(x, x.shape[-1:]),
    "centre": lambda x, y: x - x.mean(-1, keepdim=True),
    "cumsum": lambda x, y: x.cumsum(-1),
    "matmul": lambda x, y: x @ y.mT @ y / x.numel(),
}
ENDS: dict[str, Callable[[Tensor], Tensor]] = {
    "all": lambda x: x,
    "sum": torch.sum,
    "mean": torch.mean,
    "row sums": lambda x: x.sum(-1),
    "column maxima": lambda x: x.amax(0),
    "norm": torch.linalg.vector_norm,
    "variance": lambda x: x.var(correction=0),
    "logsumexp": lambda x: x.logsumexp(-1),
    "pixels and scores": lambda x: torch.cat([640 * x.sigmoid(), x.sigmoid()], -1),
}


@dataclass(frozen=True)
class Program:
    steps: tuple[str, ...]
    end: str
    shape: tuple[int, int]
    dtype: str

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)} {' > '.join((*self.steps, self.end))}"

    def declaration(self) -> type[Declaration]:
        steps, end, shape = [STEPS[name] for name in self.steps], ENDS[self.end], self.shape
        dtype = getattr(torch, self.dtype)

        def program(x: Tensor, y: Tensor) -> Tensor:
            for step in steps:
                x = step(x, y)
            return end(x)

        class Drawn(Declaration):
            def model(self, device: torch.device) -> Any:
                return program

            def inputs(self, device: torch.device) -> list[tuple[Tensor, ...]]:
                return [tuple(torch.randn(shape).to(device, dtype) for _ in "xy") for _ in range(3)]

        return Drawn


def draw_programs(count: int, seed: int) -> list[Program]:
    drawn: dict[Program, None] = {}
    programs = st.builds(
        Program,
        st.lists(st.sampled_from(list(STEPS)), min_size=1, max_size=5).map(tuple),
        st.sampled_from(list(ENDS)),
        st.tuples(st.integers(1, 9), st.integers(2, 70)),
        st.sampled_from(["float32", "bfloat16", "float16"]),
    )

    @hypothesis.seed(seed)
    @hypothesis.settings(max_examples=10 * count + 1, database=None, deadline=None)
    @hypothesis.given(programs)
    def keep(program: Program) -> None:
        drawn[program] = None

    keep()
    # Hypothesis follows each draw with near copies of it.
    return list(drawn)[:: max(1, len(drawn) // max(count, 1))][:count]
