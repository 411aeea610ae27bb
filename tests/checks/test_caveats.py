"""Passes that prove nothing, or less than they seem to."""

import shutil

import pytest
import torch
from torch import nn
from trials import Net, caveats, declare, first, judged, kinds, planted, traced, trial

from torchqual import Bounds, Bucket, Dispatcher, Variant, aoti, buckets, inductor
from torchqual._util.hashing import hash_file
from torchqual.explain.figures import figures_of

QUICK = inductor(backend="eager")


@pytest.mark.parametrize(
    "members",
    [
        {"run": lambda self, model, x: model(x).sum() and None},
        {"inputs": lambda: [torch.zeros(0, 16)]},
        {"inputs": lambda: [torch.zeros(0, 16)], "run": lambda self, model, x: (model(x), len(x))},
        {"inputs": lambda: [torch.full((4, 16), torch.nan)], "bounds": Bounds(finite=False)},
    ],
    ids=["none", "empty", "empty and a count", "nan"],
)
def test_outputs_without_a_number_prove_nothing(members):
    found = judged(declare(**members), planted(lambda f, x: f(x) + 0.5))
    assert first(found, "check", "kind", "status") == ("error", "nothing compared", "incomplete")


@pytest.mark.parametrize(
    ("members", "expected"),
    [
        ({"inputs": lambda: [torch.zeros(0, 16), torch.randn(2, 16)]}, set()),
        ({"run": lambda self, model, x: (model(x), model(x)[:0])}, {"blank_output"}),
        ({"run": lambda self, model, x: model(x) * 0}, {"blank_output"}),
    ],
)
def test_an_output_that_is_blank_on_every_call_gets_a_caveat(members, expected):
    found = judged(declare(**members), QUICK)
    assert (kinds(found), caveats(found)) == (set(), expected)


def deep():
    return nn.Sequential(*[layer for _ in range(5) for layer in (nn.Linear(16, 16), nn.Tanh())])


@pytest.mark.parametrize(("layers", "expected"), [(1, {"barely_compiled"}), (8, set())])
def test_a_model_that_is_barely_compiled_gets_a_caveat(layers, expected):
    def build(model, example):
        part = traced(model[:layers])
        return lambda x: model[layers:](part(x))

    found = judged(declare(deep), build)
    assert (kinds(found), caveats(found)) == (set(), expected)


def test_a_long_pipeline_around_a_compiled_target_does_not():
    assert not caveats(judged(declare(run=lambda self, model, x: sum(model(x).unbind())), QUICK))


def test_a_back_end_that_generates_no_code_gets_a_caveat():
    assert [caveat.kind for caveat in judged(Net, QUICK).caveats] == ["other_backend"]


def test_renamed_checkpoint_keys_get_a_caveat():
    assert caveats(judged(Net, traced)) == {"state_dict_changed"}


class Tally(nn.Module):
    def __init__(self, skips=True):
        super().__init__()
        self.history, self.skips = [], skips
        self.register_buffer("total", torch.zeros(()))

    def forward(self, x):
        self.total += x.sum() * self.gain
        if not (self.skips and torch.compiler.is_exporting()):  # which on torch 2.11 holds in torch.compile too
            self.remember()
        return x.sin()

    @torch.compiler.disable
    def remember(self):
        self.history.append(None)

    gain = 1.0


def test_a_package_shows_its_buffers_and_loses_python_state():
    found = trial(declare(Tally), aoti())
    assert (kinds(found.judgement), caveats(found.judgement)) == (set(), {"python_state_lost"})
    assert not caveats(judged(declare(lambda: Tally(skips=False)), QUICK))

    def same_package(model, example):
        return aoti()(Tally(), example)

    other_gain = declare(lambda: type("Tally", (Tally,), {"gain": 2.0})())
    assert first(judged(other_gain, same_package), "kind", "call", "path") == ("state", 1, "buffer total")

    def unobserved(model, example):
        return torch._inductor.aoti_load_package(str(found.artifacts[0].path))

    assert {"unobserved_state", "unchecked_package"} <= caveats(judged(declare(Tally), unobserved))


class Rows(nn.Module):
    """Wrong at five rows once it is exported."""

    def forward(self, x):
        return x.sin() + (torch.compiler.is_exporting() and len(x) == 5)


def test_the_report_has_the_weights_file_that_buckets_share(tmp_path):
    def without_weights(model, example):
        built = buckets({"usual": Bucket()})(model, example)
        folder = shutil.copytree(built.forward.path, tmp_path / "cut", ignore=shutil.ignore_patterns("weights.pt"))
        return Dispatcher(folder)

    found = trial(Net, buckets({"usual": Bucket()}))
    files = figures_of(found, found.started).provenance
    weights = found.artifacts[0].path.with_name("weights.pt")
    assert [(each.sha256, each.size) for each in files.weights_files] == [(hash_file(weights), weights.stat().st_size)]
    cut = trial(Net, without_weights)
    assert cut.judgement.failures
    assert figures_of(cut, cut.started).provenance.weights_files == []


def test_a_bucket_that_no_input_reaches_is_called():
    shapes = {"usual": Bucket(), "wrong": Bucket({"x": {0: 5}})}
    found = trial(declare(Rows), buckets(shapes))
    assert [each.ran for each in found.artifacts] == [True, True]
    assert first(found.judgement, "kind", "call") == ("values", None)
    assert found.judgement.findings[0].point.startswith("the bucket wrong")

    class Same(nn.Module):
        def forward(self, x):
            return x.sin() + (len(x) == 5)

    assert not judged(declare(Same), Variant(lambda model, example: buckets(shapes)(Rows(), example))).findings

    def hidden(model, example):
        inner = buckets(shapes)(Rows(), example)
        return lambda x: inner(x)

    assert first(judged(declare(Rows), hidden), "kind", "status") == ("never run", "incomplete")
