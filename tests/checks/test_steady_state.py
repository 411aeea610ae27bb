"""What ships is what repeated calls run."""

import collections

import pytest
import torch
from torch import nn
from trials import caveats, declare, first, judged, kinds, traced, trial

from torchqual import inductor

QUICK = inductor(backend="eager")


def from_call(number, fault, only=None):
    """As a CUDA graph may be: right while a shape warms up, and wrong from its call `number` on."""

    def build(model, example):
        compiled, seen = QUICK(model, example), collections.Counter()

        def call(x):
            seen[len(x)] += 1
            return fault(compiled(x)) if seen[len(x)] >= number and only in (None, len(x)) else compiled(x)

        return call

    return build


def rows(*counts):
    return lambda: [torch.randn(count, 16) for count in counts]


@pytest.mark.parametrize(
    ("counts", "plan"),
    [((4,), [1, 1]), ((4, 4), [1, 2]), ((4, 4, 4, 4, 4), [1, 2]), ((4, 5), [1, 2, 1, 2]), ((4, 5, 5, 5), [1, 2, 3, 1])],
)
def test_each_input_is_seen_once_its_shape_is_warm(counts, plan):
    found = trial(declare(inputs=rows(*counts)), traced)
    assert (found.started.recording.plan, found.judgement.findings) == (plan, [])


@pytest.mark.parametrize(("number", "only", "call"), [(2, None, 1), (3, None, 1), (3, 6, 3)])
def test_a_fault_of_later_calls_fails(number, only, call):
    found = judged(declare(inputs=rows(4, 5, 6)), from_call(number, lambda y: y * 1.01, only))
    assert first(found, "kind", "call", "repeat", "cause") == ("values", call, number - 1, "steady_state")


def test_an_exception_in_a_repeat_fails():
    found = judged(declare(inputs=rows(4)), from_call(3, lambda y: 1 / 0))
    assert first(found, "kind", "status", "call", "repeat") == ("error", "failed", 1, 2)


def test_an_output_that_only_the_steady_state_overwrites_fails():
    out = torch.empty(4, 16)
    found = judged(declare(inputs=rows(4)), from_call(2, out.copy_))
    assert first(found, "kind", "repeat") == ("aliasing", 1)


class Summing(nn.Module):
    def __init__(self, room=100):
        super().__init__()
        self.register_buffer("total", torch.zeros(16))
        self.free = [None] * room

    @torch.compiler.disable
    def take(self):
        self.free.pop()

    def forward(self, x):
        self.take()
        return x.sin() + self.total.add_(x.mean(0))


def test_a_model_with_state_is_repeated_too():
    declared = declare(Summing, rows(4))
    assert not judged(declared, QUICK).findings
    assert first(judged(declared, from_call(3, lambda y: y * 1.01)), "kind", "repeat") == ("values", 2)


def test_where_eager_takes_no_repeat_that_is_a_caveat():
    found = judged(declare(lambda: Summing(room=2), rows(4)), QUICK)
    assert (kinds(found), caveats(found)) == (set(), {"not_repeated"})


class Counted(nn.Linear):
    steps = 0

    def forward(self, x):
        self.steps += 1
        return super().forward(x).relu()


def counted():
    return nn.Sequential(Counted(16, 16))


def test_recompiling_on_every_call_fails_once_dynamo_gives_up():
    found = trial(declare(counted), QUICK)
    assert kinds(found.judgement) == {("compiled_code_ran", "not compiled")}
    assert found.started.recording.repeats[-1].evidence.fallbacks


def test_it_fails_under_a_raised_limit_too(monkeypatch):
    monkeypatch.setattr("torchqual.record.observe.MOST_SETTLING_CALLS", 4)
    with torch._dynamo.config.patch(recompile_limit=256):
        found = trial(declare(counted), QUICK)
    assert (kinds(found.judgement), found.started.recording.settled) == ({("compiled_code_ran", "not compiled")}, False)


def test_a_reset_that_hides_the_recompiling_leaves_a_caveat():
    found = judged(declare(counted, reset=lambda self, model: setattr(model[0], "steps", 0)), QUICK)
    assert (kinds(found), caveats(found)) == (set(), {"recompiles"})


def test_a_graph_that_is_compiled_once_more_and_then_kept_is_fine():
    class Lazy(nn.Linear):
        calls = 0

        def forward(self, x):
            self.calls = min(self.calls + 1, 2)
            return super().forward(x)

    found = judged(declare(lambda: nn.Sequential(Lazy(16, 16)), rows(4)), QUICK)
    assert (kinds(found), caveats(found)) == (set(), set())
