"""The decision engine: compiled against eager probabilities, and answers that do not depend on how they are batched."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from fixtures.decision import Engine, Request
from fixtures.decision.invariance import assert_same_answers, requests
from fixtures.decision.loading import load_network
from fixtures.decision.network import compile_layers
from fixtures.decision.samples import memory_for, probabilities, sample_requests
from torchqual import Qualification

# The networks are only read, so examples may share them.
quick = settings(
    max_examples=10, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)


def engine(network: Any, **options: Any) -> Engine:
    return Engine(lambda _: network, network.labels.device, **{"video": True, "average_reversed": True, **options})


class DecisionEngine(Qualification):
    variants = {"jit": compile_layers}

    def model(self, device: torch.device) -> Any:
        return load_network(device, self.options["size"], self.options["checkpoints"].get("decision"))

    def inputs(self, device: torch.device) -> list[Any]:
        """A batch of one has a graph of its own, so the first request also goes one prompt at a time."""
        asked = sample_requests()
        return [*({"request": request} for request in asked), {"request": asked[0], "batch_size": 1}]

    def run(self, model: Any, request: Request, **options: Any) -> torch.Tensor:
        return probabilities(engine(model, **options).decide(request))

    @quick
    @given(asked=requests(), size=st.integers(1, 7), tokens=st.integers(600, 2000), multiple=st.integers(1, 64))
    def test_batching_changes_no_answer(
        self, compiled: Any, asked: Request, size: int, tokens: int, multiple: int
    ) -> None:
        """Answers do not depend on the batch size, the token budget or the padding."""
        batched = engine(compiled, batch_size=size, batch_tokens=tokens, pad_to_multiple=multiple)
        assert_same_answers(compiled, asked, batched.decide(asked))

    @quick
    @given(asked=requests(), rows=st.integers(1, 3))
    def test_halving_changes_no_answer(self, compiled: Any, asked: Request, rows: int) -> None:
        """Answers do not depend on running out of memory."""
        with memory_for(compiled, rows):
            decision = engine(compiled).decide(asked)
        assert decision.halvings > 0
        assert_same_answers(compiled, asked, decision)

    @quick
    @given(asked=st.lists(requests(), min_size=2, max_size=3))
    def test_threads_change_no_answer(self, compiled: Any, asked: list[Request]) -> None:
        """Answers do not depend on what other threads ask meanwhile."""
        with ThreadPoolExecutor(len(asked)) as threads:
            decisions = list(threads.map(engine(compiled).decide, asked))
        for request, decision in zip(asked, decisions, strict=True):
            assert_same_answers(compiled, request, decision)
