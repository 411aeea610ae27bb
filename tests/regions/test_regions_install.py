"""What an install refuses, what it changes, and how it is undone."""

import functools
import inspect
from types import SimpleNamespace

import pytest
import torch
from regions_toys import Block, Stack, inner, patched, sample, step
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper, offload_wrapper
from torch.testing import assert_close

from torchqual import DeclarationError, regions


class Stubborn(Block):
    """Refuses to have its forward set or deleted, on demand."""

    refuses = ()

    def __setattr__(self, name, value):
        if name == "forward" and "set" in self.refuses:
            raise PermissionError("cannot set")
        super().__setattr__(name, value)

    def __delattr__(self, name):
        if "delete" in self.refuses:
            raise OSError("cannot delete")
        super().__delattr__(name)


def identities(model):
    return [[(name, id(part)) for name, part in parts] for parts in (model.named_modules(), model.named_parameters())]


@pytest.mark.parametrize(("scope", "suffix"), [("block", ""), ("feed_forward", ".ffn")])
def test_only_bound_forwards_change(scope, suffix):
    model = Stack()
    before = identities(model), list(model.state_dict()), inspect.signature(inner(model).forward)
    with regions("blocks", scope=scope).install(model):
        assert (identities(model), list(model.state_dict()), inspect.signature(inner(model).forward)) == before
        assert patched(model) == [f"blocks.{index}._checkpoint_wrapped_module{suffix}" for index in (0, 1)]
    assert patched(model) == []


def test_blocks_are_found_by_path_through_wrappers_and_only_once():
    pipeline = SimpleNamespace(net=Stack(wrap=lambda block: offload_wrapper(checkpoint_wrapper(block))))
    assert regions(["net.blocks.1", "net.blocks"]).install(pipeline).names == ("net.blocks.1", "net.blocks.0")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        *(({"recompile_limit": limit}, "positive integer") for limit in (0, -1, 2.0, True, "3")),
        ({"blocks": []}, "name the blocks"),
        ({"blocks": nn.ModuleList()}, "not a ModuleList"),
        ({"scope": "attention"}, "'block' or 'feed_forward'"),
        ({"feed_forward": ["a", "b"]}, "one dotted name"),
        ({"on_limit": "ignore"}, "'raise' or 'eager'"),
        ({"eager_division": "no"}, "True or False"),
        ({"on_event": []}, "function of one event"),
        ({"dynamic": ["a,b"]}, "dotted names"),
        ({"bookkeeping": ["a.b", "a"]}, "both 'a' and a part of it"),
        ({"backend": "eager", "eager_division": True}, "need backend='inductor'"),
        ({"options": {"triton.cudagraphs": True}}, "use cuda_graphs="),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    with pytest.raises(DeclarationError, match=message):
        regions(**{"blocks": "blocks", **arguments})


@pytest.mark.parametrize("version", ["2.11.0+cu128", "2.11.1"])
def test_whole_block_cuda_graphs_are_refused_where_they_are_known_to_fail(monkeypatch, version):
    monkeypatch.setattr(torch, "__version__", version)
    with pytest.raises(DeclarationError, match="use scope='feed_forward'"):
        regions("blocks", cuda_graphs=True)


@pytest.mark.parametrize("version", ["2.13.0+cpu", "2.110.0"])
def test_whole_block_cuda_graphs_are_allowed_elsewhere(monkeypatch, version):
    monkeypatch.setattr(torch, "__version__", version)
    assert regions("blocks", cuda_graphs=True).settings["options"]["triton.cudagraphs"]


def test_cuda_graphs_declare_their_hardware():
    assert regions("blocks").needs is None
    assert regions("blocks", scope="feed_forward", cuda_graphs=True).needs.lacking(torch.device("cpu"))


def put(model, block):
    model.blocks[1] = block


def compile_forward(module):
    module.forward = torch.compile(module.forward, backend="eager")


def wrap_feed_forward(model):
    inner(model, 1).ffn = checkpoint_wrapper(inner(model, 1).ffn)


@pytest.mark.parametrize(
    ("spoil", "arguments", "message"),
    [
        (lambda model: put(model, Block()), {}, r"blocks\.1 \(Block\) is not in a checkpoint wrapper"),
        (lambda model: put(model, offload_wrapper(Block())), {}, "not in a checkpoint wrapper"),
        (lambda model: put(model, torch.compile(model.blocks[1], backend="eager")), {}, r"nested.*blocks\.1"),
        (lambda model: model.compile(backend="eager"), {}, "nested compilation: the model"),
        (lambda model: compile_forward(inner(model, 1).ffn[0]), {}, r"nested compilation: blocks\.1\.ffn\.0"),
        (lambda model: compile_forward(inner(model, 1)), {"scope": "feed_forward"}, r"nested.*blocks\.1 is"),
        (lambda model: regions("blocks.1").install(model), {}, r"nested compilation: blocks\.1"),
        (lambda model: regions("blocks.1", scope="feed_forward").install(model), {"blocks": "blocks.0"}, "mixed"),
        (wrap_feed_forward, {"blocks": ["blocks", "blocks.1.ffn"]}, r"blocks\.1\.ffn is inside blocks\.1"),
        (lambda model: setattr(model, "blocks", nn.ModuleList()), {}, "holds no blocks"),
        (id, {"blocks": "layers"}, "Stack has no 'layers'; its submodules are blocks"),
        (id, {"blocks": "training"}, "is a bool, not a module"),
        (id, {"scope": "feed_forward", "feed_forward": "mlp"}, r"blocks\.0\.mlp: Block has no 'mlp'"),
        (id, {"bookkeeping": "functools.log"}, "nothing that blocks.0 can reach"),
        (id, {"bookkeeping": "self"}, "nothing that blocks.0 can reach"),
        (id, {"bookkeeping": "meta.log"}, r"start it with one of \['self', 'x', 'metadata'\]"),
    ],
)
def test_an_unfit_model_is_refused_before_anything_changes(spoil, arguments, message):
    model = Stack()
    spoil(model)
    before = patched(model)
    with pytest.raises(DeclarationError, match=message):
        regions(**{"blocks": "blocks", **arguments}).install(model)
    assert patched(model) == before


def test_compiled_code_beside_the_regions_is_allowed():
    model = Stack()
    model.head = torch.compile(nn.Linear(2, 2), backend="eager")
    assert [regions(name).install(model).names for name in ("blocks.0", "blocks.1")] == [("blocks.0",), ("blocks.1",)]


def test_a_failed_install_rolls_back():
    model = Stack(Stubborn, depth=3)
    inner(model, 2).refuses = ["set"]
    with pytest.raises(PermissionError):
        regions("blocks").install(model)
    assert patched(model) == []


def test_a_failed_rollback_does_not_hide_the_installs_error():
    model = Stack(Stubborn)
    inner(model, 0).refuses, inner(model, 1).refuses = ["delete"], ["set"]
    with pytest.raises(PermissionError, match=r"(?s)cannot set.*also failed: OSError: cannot delete"):
        regions("blocks", backend=None).install(model)
    assert_close(step(model, sample(3)), step(Stack(), sample(3)))


def test_close_restores_a_forward_that_was_already_the_instances_own():
    model = Stack()
    own = inner(model).forward = functools.partial(Block.forward, inner(model))
    regions("blocks").install(model).close()
    assert inner(model).forward is own


def test_close_leaves_a_forward_that_someone_else_has_replaced():
    model = Stack()
    handle = regions("blocks").install(model)
    ours = inner(model).forward
    theirs = inner(model).forward = functools.wraps(ours, updated=())(lambda x: ours(x))
    with pytest.raises(DeclarationError, match="nested compilation"):
        regions("blocks.0").install(model)
    handle.close()
    assert inner(model).forward is theirs
    assert_close(step(model, sample(3)), step(Stack(), sample(3)))
    assert handle.diagnostics.counts() == {}
    inner(model).forward = ours
    handle.close()
    assert patched(model) == []


def test_close_goes_on_after_an_error_and_can_be_retried():
    model = Stack(Stubborn, depth=3)
    handle = regions("blocks").install(model)
    inner(model, 1).refuses = inner(model, 2).refuses = ["delete"]
    with pytest.raises(OSError, match=r"(?s)cannot delete.*also failed"):
        handle.close()
    assert len(patched(model)) == 2
    inner(model, 1).refuses = inner(model, 2).refuses = []
    handle.close()
    handle.close()
    assert patched(model) == []


def test_a_clean_up_error_does_not_hide_the_training_error():
    model = Stack(Stubborn)
    inner(model).refuses = ["delete"]
    with pytest.raises(FloatingPointError, match=r"(?s)diverged.*cannot delete"), regions("blocks").install(model):
        raise FloatingPointError("diverged")


def test_closing_between_a_forward_and_its_backward_is_an_error_not_a_wrong_gradient():
    model = Stack()
    with regions("blocks", backend="eager").install(model) as handle:
        loss = model(sample(3)).sum()
    assert handle.graphs == 0
    with pytest.raises(RuntimeError, match="closed between a compiled forward and its backward"):
        loss.backward()
