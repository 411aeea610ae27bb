"""Golden reaches through caches and other objects, and quantised models get the limits that fit them."""

import dataclasses

import pytest
import torch
from torch import nn
from trials import CPU, caveats, declare, judged, planted, traced

from torchqual import Bounds, Lossy, Variant
from torchqual.comparison.precision import FLOAT32
from torchqual.declare.subject import Subject
from torchqual.findings import Basis, Kind
from torchqual.record.reference import record_reference
from torchqual.trial.setup import Setup
from torchqual.trial.trial import run_trial


class StaticCache:
    def __init__(self):
        self.keys, self.history = torch.zeros(4, 16, dtype=torch.bfloat16), []


class Attention(nn.Linear):
    def forward(self, x, cache):
        key = super().forward(x)
        cache.keys.index_copy_(0, torch.tensor([len(cache.history)]), key)
        cache.history.append(key)
        return key @ cache.keys.T @ cache.keys


class WithOwnCache(Attention):
    def forward(self, x):
        return super().forward(x, self.cache)


def with_own_cache():
    model = WithOwnCache(16, 16).bfloat16()
    model.cache = StaticCache()
    return model


def decode(self, model, x):
    cache = StaticCache()
    outputs = torch.cat([model(row, cache) for row in x.split(1)])
    return outputs @ cache.keys.T @ torch.cat(cache.history)


class Latent:
    def __init__(self, mean):
        self.mean = mean


class Encoder(nn.Linear):
    def forward(self, x):
        return Latent(super().forward(x).tanh() * 1.3)


def autoencoder():
    return nn.ModuleDict({"encoder": Encoder(16, 16), "decoder": nn.Linear(16, 16)}).bfloat16()


def rows(count):
    return torch.randn(count, 16).bfloat16()


THROUGH_OBJECTS = {
    "a pipeline's cache": declare(lambda: Attention(16, 16).bfloat16(), lambda: [rows(4)], run=decode),
    "a cache among the inputs": declare(lambda: Attention(16, 16).bfloat16(), lambda: [(rows(1), StaticCache())]),
    "the model's own cache": declare(with_own_cache, lambda: [rows(1), rows(1)]),
    "an object that goes on to a narrow module": declare(
        autoencoder,
        lambda: [rows(4)],
        target="encoder",
        run=lambda self, model, x: model.decoder(model.encoder(x).mean),
    ),
}


@pytest.mark.parametrize("case", THROUGH_OBJECTS)
def test_golden_is_kept_through(case):
    reference = record_reference(Subject(THROUGH_OBJECTS[case], CPU))
    eager, golden = (side.calls[-1].outputs["output"].double() for side in (reference.eager, reference.golden))
    assert 0 < (eager - golden).norm() < 0.02 * golden.norm()


def by_torchao(config):
    def step(model):
        from torchao import quantization

        quantization.quantize_(model, getattr(quantization, config)(set_inductor_config=False))
        return model

    return step


def by_torch(model):
    return torch.ao.quantization.quantize_dynamic(model, {nn.Linear})


def on_a_grid(x):
    scale = x.abs().amax(-1, keepdim=True) / 127
    return (x / scale).round() * scale


def before_each_layer(rounded):
    def step(model):
        for layer in model[::2]:
            layer.register_forward_pre_hook(lambda _, args: rounded(args[0]))
        return model

    return step


def rounding_weights(model):
    for layer in model[::2]:
        layer.weight.data = on_a_grid(layer.weight.data)
    return model


ACTIVATIONS = {
    "torchao": by_torchao("Int8DynamicActivationInt8WeightConfig"),
    "torch.ao": by_torch,
    "simulated": before_each_layer(on_a_grid),
    "bfloat16": before_each_layer(lambda x: x.bfloat16().float()),
}
WEIGHTS = {"torchao": by_torchao("Int8WeightOnlyConfig"), "simulated": rounding_weights}


class Floor(nn.Module):
    """A model's own rounding, which is not the step's."""

    def forward(self, x):
        return x + 0 * x.floor()


def wide():
    return nn.Sequential(nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 64), Floor(), nn.Linear(64, 64)).eval()


WIDE = Subject(declare(wide, lambda: [torch.randn(256, 64)]), CPU)


def trial(step, build, reference):
    return run_trial(Setup.here(WIDE, Variant(build, lossy=Lossy(step, Bounds(relative_rms=0.1))), reference)).judgement


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")  # of torch.ao
@pytest.mark.parametrize("step", ACTIVATIONS)
def test_quantised_activations_may_round_apart_and_no_further(step):
    reference = record_reference(WIDE, ACTIVATIONS[step])
    assert reference.golden.calls[0].outputs["output"].allclose(wide_golden())
    # As Inductor's last bits do in a larger model, this sends a few activations to the next step.
    correct = trial(ACTIVATIONS[step], planted(lambda f, x: f(x + 2**-14 * x.sin())), reference)
    assert not correct.findings
    ((*_, output),) = correct.measured
    assert output.max > FLOAT32.direct[1] * output.rms
    assert {limit.basis for limit in output.limits} == {Basis.RULE}
    wrong = trial(ACTIVATIONS[step], planted(lambda f, x: f(x) * 1.1), reference)
    assert {(each.check, each.kind) for each in wrong.findings} == {("error", Kind.VALUES)}


def wide_golden():
    return record_reference(WIDE).golden.calls[0].outputs["output"]


@pytest.mark.parametrize("step", WEIGHTS)
def test_quantised_weights_keep_the_tight_limits(step):
    reference = record_reference(WIDE, WEIGHTS[step])
    assert reference.precision == FLOAT32
    assert not trial(WEIGHTS[step], traced, reference).findings
    assert trial(WEIGHTS[step], planted(lambda f, x: f(x) * 1.001), reference).findings


def test_a_model_that_comes_quantised_is_recognised_too():
    subject = dataclasses.replace(
        WIDE, declared=declare(lambda: ACTIVATIONS["torchao"](wide()), lambda: [rows(8).float().repeat(1, 4)])
    )
    assert record_reference(subject).precision.ceiling > FLOAT32.ceiling


def test_golden_takes_eagers_answer_for_a_query_that_may_see_no_key(monkeypatch):
    attention = nn.functional.scaled_dot_product_attention

    def as_on_a_gpu(query, key, value, mask):
        """cuDNN's kernel, which takes only 16 bits, lets such a query see every key. The others give zeros."""
        return attention(query, key, value, mask | ~mask.any(-1, keepdim=True) if query.itemsize == 2 else mask)

    monkeypatch.setattr(nn.functional, "scaled_dot_product_attention", as_on_a_gpu)
    mask = torch.ones(32, 32, dtype=torch.bool).tril() & (torch.arange(32) >= 20)
    declared = declare(
        lambda: lambda *args: nn.functional.scaled_dot_product_attention(*args),
        lambda: [(*torch.randn(3, 2, 32, 16).bfloat16(), mask)],
    )
    right = judged(declared, traced)
    assert (right.findings, caveats(right)) == ([], set())
    assert judged(declared, planted(lambda compiled, *args: compiled(*args) * 1.03)).failures
