"""A warm cache is never served stale: real builds before and after a change, on one folder."""

import inspect
import os

import pytest
import torch
from projects import UNTIMED, qualify, write
from subclass_toy import Scaled
from torch import nn

from torchqual import Example
from torchqual._compat.inductor import inductor_settings
from torchqual.recipes.packages.aoti import export_program, package_key

# FACTOR stands for an edit. Both sides of a right one change together; a wrong one changes only compiled code.
OWN_CODE = """
FACTOR = int(os.environ["FACTOR"])

@torch.library.custom_op("mine::scale", mutates_args=())
def scale(x: torch.Tensor) -> torch.Tensor:
    return 2 * x

scale.register_fake(torch.empty_like)
scale.register_autograd(lambda _, gradient: FACTOR * gradient)

@torch.library.custom_op("mine::double", mutates_args=())
def double(x: torch.Tensor) -> torch.Tensor:
    return 2 * x

double.register_fake(lambda x: torch.empty_like(x) if FACTOR == 2 else torch.empty_like(x).t())

library = torch.library.Library("mine", "FRAGMENT")
library.define("composite(Tensor x) -> Tensor")
library.impl("composite", lambda x: FACTOR * x, "CompositeImplicitAutograd")

SUBCLASS
WEIGHT = Scaled(torch.eye(8))

def decomposed(model, example):
    from torch._inductor.decomposition import register_decomposition

    register_decomposition([torch.ops.aten.cosh])(lambda x: (x.exp() + (-x).exp()) / FACTOR)
    return inductor()(model, example)

class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)

class Case(Qualification):
    def model(self, device):
        return Calls(type(self).function)

    def inputs(self, device):
        return [torch.randn(8, 8)]

class Backward(Case):
    variants, function, gradients = {"backward": inductor()}, scale, True

class Composite(Case):
    variants, function = {"composite": inductor()}, torch.ops.mine.composite

    def test_fixture(self, compiled):
        assert compiled(torch.ones(8, 8)).unique().item() == FACTOR

class Subclass(Case):
    variants, function = {"subclass": inductor()}, lambda x: x @ WEIGHT

class Fake(Case):
    variants, function = {"fake": inductor()}, double

class Decomposed(Case):
    variants, function = {"decomposed": decomposed}, torch.cosh
""".replace("SUBCLASS", inspect.getsource(Scaled))


def gate(folder, factor, *options):
    environment = os.environ | {"FACTOR": str(factor)}
    return qualify(folder, "--qualify-cache=gate", *(options or UNTIMED), env=environment)


@pytest.mark.parametrize(
    "verdicts",
    [
        {"composite": "qualified", "fake": "failed"},
        pytest.param(
            {"backward": "qualified", "subclass": "qualified", "decomposed": "failed"}, marks=pytest.mark.slow
        ),
    ],
    ids="-".join,
)
def test_an_edit_outside_the_graph_gets_the_verdict_of_a_fresh_build(tmp_path, verdicts):
    write(tmp_path, OWN_CODE)
    chosen = [*UNTIMED, *(f"test_model.py::{name.title()}" for name in verdicts)]
    assert gate(tmp_path, 2, *chosen).verdicts == dict.fromkeys(verdicts, "qualified")
    assert gate(tmp_path, 3, *chosen).verdicts == verdicts


@pytest.mark.slow
def test_a_timed_run_restarts_as_a_service_would_and_warms_the_gate_for_a_custom_operator(tmp_path):
    write(tmp_path, OWN_CODE)
    timed = gate(tmp_path, 2, "test_model.py::Fake", "-k", "restart").result("fake")
    assert (timed["verdict"], timed["startup"]["warm"]["autograd_hit"]) == ("qualified", 1)
    gated = gate(tmp_path, 2, "test_model.py::Fake", *UNTIMED).result("fake")
    assert (gated["verdict"], gated["build"]["graph_hit"], gated["build"]["graph_miss"]) == ("qualified", 1, 0)
    assert any(note.endswith("a change to the code of mine") for note in gated["notes"])


@pytest.mark.slow
def test_what_a_timed_run_built_with_a_decomposition_is_not_served_once_that_is_gone(tmp_path):
    write(tmp_path, OWN_CODE)
    assert gate(tmp_path, 2, "test_model.py::Decomposed", "-k", "restart").status == 0
    write(tmp_path, OWN_CODE.replace('"decomposed": decomposed', '"decomposed": inductor()'))
    build = gate(tmp_path, 2, "test_model.py::Decomposed", *UNTIMED).result("decomposed")["build"]
    assert (build["graph_hit"], build["graph_miss"]) == (0, 1)


def key(model=None, options=None, shapes=None):
    torch.manual_seed(0)
    example = Example((torch.ones(2, 4),))
    program, description = export_program((model or (lambda: nn.Linear(4, 4)))(), example, shapes)
    return package_key(program, description, options or {}, example.device)


def test_a_package_has_another_key_for_other_code_shapes_options_or_triton(tmp_path, monkeypatch):
    keys = [key(), key(options={"epilogue_fusion": False}), key(shapes=[{0: torch.export.Dim("rows")}])]
    keys += [key(lambda slope=slope: nn.Sequential(nn.Linear(4, 4), nn.LeakyReLU(slope))) for slope in (0.1, 0.2)]
    with inductor_settings({"pattern_matcher": False}):
        keys.append(key())
    assert key() == keys[0]
    (tmp_path / "triton-99.dist-info").mkdir()
    (tmp_path / "triton-99.dist-info/METADATA").write_text("Name: triton\nVersion: 99\n")
    monkeypatch.syspath_prepend(tmp_path)
    keys.append(key())
    assert len(set(keys)) == len(keys)


def add_decomposition(monkeypatch):
    from torch._inductor.decomposition import decompositions

    monkeypatch.setitem(decompositions, torch.ops.aten.cosh.default, lambda x: x)


def add_lowering(monkeypatch):
    from torch._inductor import lowering

    cosh = torch.ops.aten.cosh.default
    monkeypatch.setitem(lowering.lowerings, cosh, lowering.lowerings[cosh])
    lowering.register_lowering(cosh)(lambda x: x)


def own_pass(monkeypatch):
    from torch._inductor.fx_passes import post_grad
    from torch._inductor.pattern_matcher import PatternMatcherPass

    monkeypatch.setattr(post_grad, "pass_patterns", [*post_grad.pass_patterns, PatternMatcherPass()])
    return post_grad.pass_patterns[-1]


def add_pattern(monkeypatch):
    from torch._inductor.pattern_matcher import Arg, CallFunction, register_graph_pattern

    pattern = CallFunction(torch.ops.aten.cosh.default, Arg())
    register_graph_pattern(pattern, pass_dict=own_pass(monkeypatch))(lambda match, x: None)


def add_replacement(monkeypatch):
    from torch._inductor.pattern_matcher import fwd_only, register_replacement

    register_replacement(lambda x: x.cosh(), lambda x: x.sinh(), [torch.ones(2)], fwd_only, own_pass(monkeypatch))


@pytest.mark.parametrize("add", [add_decomposition, add_lowering, add_pattern, add_replacement])
def test_a_package_is_never_reused_under_an_addition_to_inductor(add, monkeypatch):
    assert key() == key()
    add(monkeypatch)
    assert key() != key()
