"""Regions under tools that watch every operator, and with the compiler switched off."""

import logging
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from regions_toys import Stack, forward_raises, sample, step
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import create_selective_checkpoint_contexts, set_checkpoint_debug_enabled
from torch.utils.flop_counter import FlopCounterMode

from torchqual import RecompileLimitError, regions

SELECTIVE = partial(
    checkpoint_wrapper, context_fn=partial(create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default])
)


class Products(TorchDispatchMode):
    """Counts as FlopCounterMode does, whose module hooks around half a step break a selective checkpoint in eager."""

    flops = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.flops += operator in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default)
        return operator(*args, **(kwargs or {}))

    def get_total_flops(self):
        return self.flops


def train(model, around_forward=None, around_backward=None):
    """`backward`, since a FlopCounterMode's hooks do not work under `autograd.grad`."""
    model.zero_grad()
    with around_forward or nullcontext():
        loss = model(sample(3)).square().sum()
    with around_backward or nullcontext():
        loss.backward()
    return [parameter.grad for parameter in model.parameters()]


def counted(model):
    with FlopCounterMode(display=False) as counter:
        return train(model), counter.get_total_flops()


@pytest.mark.parametrize("on_limit", ["raise", "eager"])
def test_a_flop_counter_sees_what_it_sees_in_eager_before_and_after_the_compile(on_limit):
    model, expected = Stack(), counted(Stack())
    assert expected[1] > 0
    handle = regions("blocks", backend="aot_eager", recompile_limit=1, on_limit=on_limit).install(model)
    for graphs in (0, 1):
        assert_close(counted(model), expected)
        assert (handle.diagnostics.reset().count("fallback"), handle.graphs) == (4, graphs)
        assert_close(train(model), expected[0])
        assert (handle.diagnostics.count("fallback"), handle.graphs) == (0, 1)


@pytest.mark.parametrize(
    ("wrap", "mode"),
    [(checkpoint_wrapper, partial(FlopCounterMode, display=False)), (SELECTIVE, Products)],
    ids=["full", "selective"],
)
@pytest.mark.parametrize(("half", "fallbacks"), [("around_forward", 4), ("around_backward", 0)])
def test_a_mode_around_half_a_step_leaves_the_recomputation_as_its_forward_was(wrap, mode, half, fallbacks):
    model, counter, in_eager = Stack(wrap=wrap), mode(), mode()
    handle = regions("blocks", backend="aot_eager", recompile_limit=1).install(model)
    assert_close(train(model, **{half: counter}), train(Stack(wrap=wrap), **{half: in_eager}))
    assert handle.diagnostics.count("fallback") == fallbacks
    assert counter.get_total_flops() == in_eager.get_total_flops() > 0


@pytest.mark.parametrize("on_limit", ["raise", "eager"])
@pytest.mark.parametrize("debug_everywhere", [False, True])
def test_a_checkpoint_in_debug_mode_runs_eagerly(on_limit, debug_everywhere, monkeypatch):
    monkeypatch.setattr(logging.getLogger("LoggingTensor"), "handlers", [])  # pytest's cannot format torch's records
    model = Stack(depth=1, wrap=partial(checkpoint_wrapper, debug=not debug_everywhere))
    handle = regions("blocks", backend="aot_eager", on_limit=on_limit).install(model)
    with set_checkpoint_debug_enabled(debug_everywhere or None):
        assert_close(train(model), train(Stack(depth=1)))
    assert (handle.diagnostics.count("fallback"), handle.graphs) == (2, 0)


def test_counting_flops_does_not_use_up_the_warning_about_the_limit(caplog):
    model = Stack()
    regions("blocks", backend="eager", recompile_limit=1, on_limit="eager").install(model)
    counted(model)
    model(sample(3)), model(sample(2, 3))
    assert [record.levelno for record in caplog.records if record.name == "torchqual.regions"] == [logging.WARNING] * 2


@pytest.mark.parametrize(
    "switched_off",
    [partial(torch.compiler.set_stance, "force_eager"), partial(torch._dynamo.config.patch, disable=True)],
    ids=["stance", "setting"],
)
def test_a_switched_off_compiler_follows_the_policy(switched_off):
    strict, lenient = Stack(), Stack()
    regions("blocks", backend="eager").install(strict)
    handle = regions("blocks", backend="eager", on_limit="eager").install(lenient)
    with switched_off():
        with forward_raises(RecompileLimitError, match="switched off"):
            strict(sample(3))
        assert_close(step(lenient, sample(3)), step(Stack(), sample(3)))
    assert (handle.diagnostics.count("fallback"), handle.graphs) == (4, 0)
