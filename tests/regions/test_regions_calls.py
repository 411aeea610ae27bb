"""How calls run once regions are installed."""

import copy
import gc
import logging
import pickle
import weakref
from functools import partial

import pytest
import torch
from regions_toys import Block, Recorder, Stack, forward_raises, gradients, inner, sample, step
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import CheckpointImpl, checkpoint_wrapper
from torch.testing import assert_close

from torchqual import Example, regions
from torchqual.recipes.regions import RecompileLimitError, RegionHandle
from torchqual.record.evidence import Watch


class Switched(Block):
    """Its guards read `mode`, though its values do not depend on it."""

    mode = "a"

    def forward(self, x):
        return super().forward(x) if self.mode in ("a", "b") else x


@pytest.mark.parametrize(("scope", "suffix"), [("block", ""), ("feed_forward", ".ffn")])
def test_blocks_and_lengths_share_one_graph_and_match_eager(scope, suffix):
    model = Stack()
    with regions("blocks", scope=scope, backend="aot_eager").install(model) as handle:
        for length in (4, 3, 7):  # the first equals the width
            assert_close(step(model, sample(length)), step(Stack(), sample(length)))
        assert handle.graphs == 1
        assert handle.names == (f"blocks.0{suffix}", f"blocks.1{suffix}")


def test_only_calls_with_gradients_run_compiled():
    model, backend = Stack(), Recorder()
    handle = regions("blocks", backend=backend).install(model)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            model(sample(3))
    assert backend.graphs == []
    step(model, sample(3))
    with torch.no_grad():
        model(sample(3))
    assert backend.runs == [0] * 4
    assert handle.diagnostics.count("returned", grad=False) == 6


def test_as_a_variant_it_returns_the_model_with_a_handle_to_find():
    model = Stack()
    assert regions("blocks", backend="eager")(model, Example()) is model
    RegionHandle.of(model).close()
    with pytest.raises(ValueError, match="0 open installs"):
        RegionHandle.of(model)


def test_a_graph_break_is_an_error_under_either_policy():
    class Breaks(Block):
        def forward(self, x):
            torch._dynamo.graph_break()
            return x

    model = Stack(Breaks)
    handle = regions("blocks", backend="eager", on_limit="eager").install(model)
    with forward_raises(torch._dynamo.exc.Unsupported):
        model(sample(3))
    assert (handle.diagnostics.count("failed"), handle.graphs) == (1, 0)


def test_the_switches_reach_inductor_in_both_directions_and_do_not_outlast_the_call():
    from torch._inductor import config

    def read():
        return config.emulate_precision_casts, config.eager_numerics.division_rounding, config.triton.cudagraphs

    class Product(Block):
        def __init__(self):
            super().__init__()
            self.ffn = torch.nn.Linear(4, 4, bias=False)  # needs no generated kernel, so it compiles quickly

    model, seen = Stack(Product), []
    options = {"post_grad_custom_post_pass": lambda graph: seen.append(read())}
    regions("blocks", scope="feed_forward", cuda_graphs=True, eager_division=True, options=options).install(model)
    assert_close(step(model, sample(3)), step(Stack(Product), sample(3)))
    assert seen == [(True, True, True)] * 2
    assert read() == (False, False, False)
    assert [name for name, on in regions("blocks").settings["options"].items() if on] == ["emulate_precision_casts"]


def test_strict_mode_raises_at_the_limit_and_names_the_guard():
    model, limit = Stack(), torch._dynamo.config.recompile_limit
    regions("blocks", backend="eager", recompile_limit=1).install(model)
    step(model, sample(3))
    with forward_raises(RecompileLimitError, match=r"blocks\.0: the recompile limit of 1 .* rank mismatch"):
        model(sample(2, 3))
    assert torch._dynamo.config.recompile_limit == limit
    assert_close(step(model, sample(5)), step(Stack(), sample(5)))


def test_the_limit_is_independent_of_torchs_and_of_other_installs():
    first, second = Stack(depth=1), Stack(depth=1)
    own = regions("blocks", backend="eager", recompile_limit=2).install(first)
    regions("blocks", backend="eager").install(second)
    with torch._dynamo.config.patch(recompile_limit=1):
        first(sample(3)), first(sample(2, 3)), second(sample(3))
        with forward_raises(RecompileLimitError, match="limit of 1"):
            second(sample(2, 3))
    assert own.graphs == 2


def test_past_the_limit_a_call_and_its_recomputation_run_eagerly(caplog):
    def loss(model):
        return sum(model(x).square().sum() for x in (sample(3), sample(2, 3), sample(5)))

    model, eager = Stack(), Stack()
    handle = regions("blocks", backend="aot_eager", recompile_limit=1, on_limit="eager").install(model)
    with Watch().active() as watch:
        assert_close(gradients(model, loss(model)), gradients(eager, loss(eager)))
    assert [handle.diagnostics.count("fallback", phase=phase) for phase in ("forward", "recompute")] == [2, 2]
    assert len(watch.current.fallbacks) == 2, "the suite must hear of a partial fallback"
    assert [record.levelno for record in caplog.records if record.name == "torchqual.regions"] == [logging.WARNING]


def test_an_eager_forward_is_recomputed_eagerly_though_a_graph_fits_by_then():
    model = Stack(Switched, depth=1)
    regions("blocks", backend="aot_eager", recompile_limit=1, on_limit="eager").install(model)
    expected = step(model, sample(3))[1]
    inner(model).mode = "b"
    loss = model(sample(3)).square().sum()
    inner(model).mode = "a"
    assert_close(gradients(model, loss), expected)


def test_a_compiled_forward_is_never_recomputed_eagerly():
    model = Stack(Switched, depth=1)
    regions("blocks", backend="eager", recompile_limit=1, on_limit="eager").install(model)
    loss = model(sample(3)).sum()
    inner(model).mode = "b"
    with pytest.raises(RecompileLimitError, match=r"cannot be recomputed eagerly.*mode"):
        loss.backward()


def test_each_call_is_recomputed_on_the_graph_that_it_ran_on():
    class Twice(Block):
        def forward(self, x):
            return self.ffn(self.ffn(x)[None]).sin()

    model, backend = Stack(Twice, depth=1), Recorder()
    regions("blocks", scope="feed_forward", backend=backend).install(model)
    loss = model(sample(3)).sum()
    loss.backward(retain_graph=True)
    loss.backward()
    assert backend.runs == [0, 1] * 3


def test_a_forward_from_before_the_install_is_recomputed_eagerly():
    model = Stack()
    loss = model(sample(3)).square().sum()
    handle = regions("blocks", backend="aot_eager").install(model)
    assert_close(gradients(model, loss), step(Stack(), sample(3))[1])
    assert handle.graphs == 0


def test_reentrant_checkpoints_compile_only_their_recomputation():
    wrap = partial(checkpoint_wrapper, checkpoint_impl=CheckpointImpl.REENTRANT)
    model = Stack(wrap=wrap)
    handle = regions("blocks", backend="eager").install(model)
    model(sample(3)).square().sum().backward()
    assert_close(tuple(p.grad for p in model.parameters()), step(Stack(), sample(3))[1])
    returned = {(event.phase, event.grad) for event in handle.diagnostics.counts()}
    assert returned == {("forward", False), ("recompute", True)}


def test_graphs_that_a_reset_emptied_do_not_count():
    model = Stack(depth=1)
    handle = regions("blocks", backend="eager", recompile_limit=1).install(model)
    step(model, sample(3))
    torch.compiler.reset()
    step(model, sample(3))
    assert (handle.graphs, handle.diagnostics.count("fallback")) == (1, 0)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_of_the_model_is_eager_and_uses_its_own_weights(duplicate):
    model = Stack()
    handle = regions("blocks", backend="eager").install(model)
    twin = duplicate(model)
    torch.nn.init.zeros_(inner(model).ffn[0].weight)
    assert_close(step(twin, sample(3)), step(Stack(), sample(3)))
    assert handle.diagnostics.counts() == {}


def test_regions_keep_no_tensor_alive():
    model = Stack()
    handle = regions("blocks", backend="eager").install(model)
    step(model, sample(3))
    x = sample(5)
    output = model(x)
    alive = weakref.ref(x), weakref.ref(output)
    del x, output
    gc.collect()
    assert [reference() for reference in alive] == [None, None]
    assert handle.diagnostics.count("returned", phase="forward") == 4


def test_the_limit_names_the_size_guard_that_broke():
    class BySize(torch.nn.Module):
        def forward(self, x):
            return x * 2 if x.shape[0] > 100 else x * 3

    model = torch.nn.ModuleDict({"blocks": torch.nn.ModuleList([checkpoint_wrapper(BySize())])})
    with regions("blocks", recompile_limit=1, backend="eager").install(model):
        model.blocks[0](torch.ones(5, 4, requires_grad=True))
        with pytest.raises(RecompileLimitError, match=r"size\(\)\[0\] <= 100"):
            model.blocks[0](torch.ones(500, 4, requires_grad=True))
