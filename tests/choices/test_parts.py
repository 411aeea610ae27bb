"""Pipelines with several compiled parts, and with noise of their own."""

import pytest
import torch
from torch import nn
from trials import CPU, caveats, declare, first, judged, kinds, trial

from torchqual import aoti, capture, inductor, package
from torchqual._util.errors import DeclarationError
from torchqual.declare.declaration import check_declaration
from torchqual.declare.subject import Subject
from torchqual.declare.target import stand_in
from torchqual.record.reference import record_reference

QUICK = inductor(backend="eager")


class Codec(nn.Module):
    def __init__(self):
        super().__init__()
        self.down, self.up, self.encoded = nn.Linear(16, 16), nn.Linear(16, 16), False

    def encode(self, x):
        self.encoded = True
        return self.down(x)

    def decode(self, z):
        return self.up(z).tanh() * (1 if self.encoded else 0)


class Pipeline:
    """Like those of diffusers, it draws in the dtype that its denoiser has."""

    def __init__(self):
        self.denoiser, self.codec = nn.Linear(16, 16).bfloat16(), Codec().bfloat16()

    def __call__(self, x):
        noise = torch.randn(x.shape, generator=torch.Generator().manual_seed(0), dtype=self.denoiser.weight.dtype)
        z = self.codec.encode(x) + noise
        for _ in range(2):
            z = z - 0.5 * self.denoiser(z)
        return self.codec.decode(z)


def parts(*target):
    return declare(Pipeline, lambda: [torch.randn(7, 16).bfloat16(), torch.randn(64, 16).bfloat16()], target=target)


ALL = parts("denoiser", "codec.encode", "codec.decode")


def test_each_part_runs_compiled_and_is_judged():
    right = judged(ALL, QUICK)
    assert (right.findings, caveats(right)) == ([], set())
    paths = {each.output.path for each in right.measured if each.output.noise is not None}
    assert paths == {"output", "codec.encode() from step 1", "denoiser() from step 2", "codec.decode() from step 4"}


def test_two_methods_of_one_module_share_its_attributes():
    pipeline, x = Pipeline(), torch.randn(2, 16).bfloat16()
    twin = QUICK(pipeline, capture(Pipeline(), lambda each: each(x), ALL.target))
    assert twin(x).any()
    assert (twin.codec.encoded, pipeline.codec.encoded) == (True, False)


def test_a_part_that_stays_eager_is_named():
    def wraps_the_codec(pipeline, example):
        pipeline.denoiser = torch.compile(pipeline.denoiser, backend="eager")
        pipeline.codec = torch.compile(pipeline.codec, backend="eager")
        return pipeline

    found = trial(parts("denoiser", "codec.decode"), wraps_the_codec)
    assert kinds(found.judgement) == {("compiled_code_ran", "not compiled")}
    assert found.started.recording.calls[0].evidence.eager_target_calls == {"codec.decode": [1]}


def test_a_fault_that_the_next_part_hides_is_put_on_its_own_part():
    def build(pipeline, example):
        compiled = QUICK(pipeline, example)
        return stand_in(compiled, "codec.encode", lambda encode: lambda x: encode(x) + 0.004)

    found = judged(ALL, build)
    assert "codec.encode() from step 1" in {each.path for each in found.failures}


def test_each_part_may_have_a_recipe_of_its_own(tmp_path):
    def build(pipeline, example):
        packaged = aoti(({0: torch.export.Dim("rows", max=64)},), path=tmp_path / "denoiser.pt2")
        return QUICK(packaged(pipeline, example.parts["denoiser"]), example.parts["codec.decode"])

    found = trial(parts("codec.decode", "denoiser"), build)
    assert not found.judgement.findings
    assert [(each.example.target, bool(each.space)) for each in found.artifacts] == [("denoiser", True)]


@pytest.mark.parametrize("recipe", [aoti(path="one.pt2"), package("one.pt2")])
def test_one_path_for_several_parts_is_refused(recipe):
    with pytest.raises(DeclarationError, match=r"example\.parts"):
        trial(ALL, recipe)


def test_a_part_that_the_pipeline_never_calls_is_refused():
    with pytest.raises(DeclarationError, match=r"codec\.forward"):
        record_reference(Subject(parts("denoiser", "codec.forward"), CPU))


@pytest.mark.parametrize("members", [{"target": ()}, {"target": ("a", "a")}, {"target": ("a", "b"), "replay": True}])
def test_a_wrong_tuple_is_refused(members):
    with pytest.raises(DeclarationError, match="target"):
        check_declaration(declare(variants={"v": QUICK}, **members), "v")


def test_golden_draws_the_pipelines_noise_as_eager_does():
    declared = parts("denoiser")
    right = judged(declared, QUICK)
    assert (right.findings, caveats(right)) == ([], set())

    def darker(pipeline, example):
        return stand_in(QUICK(pipeline, example), "codec.decode", lambda decode: lambda z: decode(z) - 0.01)

    assert first(judged(declared, darker), "kind", "path") == ("values", "output")


@pytest.mark.parametrize(
    "draw",
    [
        lambda x: x + torch.randn_like(x),
        lambda x: x * torch.empty_like(x).uniform_(1, 2),
        lambda x: x + torch.normal(x, 0.5),
        lambda x: torch.native_dropout(x, 0.3, True)[0] * x,
        lambda x: torch.bernoulli(x.sigmoid()) + x.exp(),
    ],
    ids=["like", "in place", "around a mean", "dropout", "bernoulli"],
)
def test_golden_draws_as_eager_does_inside_the_target(draw):
    reference = record_reference(Subject(declare(lambda: draw, lambda: [torch.randn(7, 333).bfloat16()]), CPU))
    eager, golden = (side.calls[0].outputs["output"] for side in (reference.eager, reference.golden))
    assert golden.dtype == torch.float32
    assert 0 < (eager - golden).abs().max() < 0.02 * golden.abs().max()
