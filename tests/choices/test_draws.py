"""Samples that the target draws from probabilities or rates which it has computed, and so rounded."""

import pytest
import torch
from choosing import Scored, precise, samples, scored
from torch._inductor.lowering import lowerings
from trials import caveats, declare, judged, kinds

from torchqual import inductor
from torchqual._compat.inductor import inductor_settings
from torchqual.record.choices.hints import Hints, fingerprint
from torchqual.record.choices.kinds import Parameters, Threshold
from torchqual.record.choices.operators import parameter_of
from torchqual.record.choices.trace import Hint

aten = torch.ops.aten


SAMPLER = scored(samples, rows=512)


@pytest.mark.internals
def test_draws_from_parameters_that_inductor_rounds_otherwise_qualify():
    right = judged(SAMPLER, inductor())
    assert (right.findings, caveats(right) - {"kernels_not_judged"}) == ([], {"random_draws"})
    followed = {each.site.operator for each in right.reference.sites if each.site.of_parameters and each.flipped}
    assert followed == {"multinomial", "bernoulli", "poisson", "_standard_gamma"}
    assert aten.bernoulli.default in torch._inductor.decomposition.decompositions


@pytest.mark.internals
def test_a_sampler_qualifies_on_a_ci_runner(monkeypatch):
    monkeypatch.setenv("CI", "true")
    monkeypatch.delitem(lowerings, aten.bernoulli.default, raising=False)  # an earlier test may have left it
    with inductor_settings({"fx_graph_cache": False}):
        right = judged(scored(lambda y: torch.bernoulli(y.sigmoid())), inductor())
    assert right.findings == []
    assert aten.bernoulli.default in lowerings


def test_parameters_that_are_off_by_more_than_rounding_fail():
    def biased(model, example):
        model.scores[3].bias.data[4] += 0.06
        return inductor()(model, example)

    assert kinds(judged(SAMPLER, biased)) == {("error", "choice")}


def test_one_sample_that_its_parameters_do_not_give_fails():
    def one_flipped(model, example):
        def call(x):
            found = compiled(x)
            found["spikes"][1, 7, 3] = 1 - found["spikes"][1, 7, 3]
            return found

        compiled = inductor()(model, example)
        return call

    found = judged(SAMPLER, one_flipped)
    assert [(each.kind, each.path) for each in found.findings] == [("values", "output['spikes']")]


def test_a_wrong_temperature_fails_though_the_few_samples_are_the_same():
    def model():
        return Scored(lambda y: torch.multinomial(y.softmax(-1), 1))

    def cooler(model, example):
        model.scores[3].weight.data *= 1.001
        return inductor()(model, example)

    declared = declare(model, lambda: [torch.randn(1, 32)])
    right = judged(declared, inductor())
    assert (right.findings, caveats(right)) == ([], set())
    assert kinds(judged(declared, cooler)) == {("error", "choice")}
    assert caveats(judged(declared, inductor(backend="eager"))) == {"choices_unseen"}


def test_the_mask_of_a_filtered_distribution_is_not_taken_for_its_probabilities():
    shares = (4 * torch.randn(64, 300)).softmax(-1)
    mask = Threshold(shares, 0.01, shares > 0.01)
    own, candidates = Parameters(shares * mask.chosen), 1.001 * shares * mask.chosen
    hints = [Hint(mask.chosen, fingerprint(own), mask.shape)]
    assert Hints(hints, 0.4).chosen_for(own) is None
    assert Hints([*hints, Hint(candidates, drawn_from=True)], 0.4).chosen_for(own).equal(candidates)


def test_a_runtime_that_hides_its_probabilities_gets_a_caveat():
    declared = scored(lambda y: torch.bernoulli(y.float().sigmoid()).to(y), rows=512)
    right = judged(declared, precise())
    assert (right.findings, "choices_unseen" in caveats(right)) == ([], True)
    assert judged(declared, precise(lambda out: 1 - out)).failures


@pytest.mark.parametrize(
    ("operator", "second", "place"),
    [
        (aten.bernoulli.default, (), 0),
        (aten.bernoulli.Tensor, (torch.rand(3),), 1),
        (aten.bernoulli.p, (0.5,), None),
        (aten.bernoulli_.float, (), None),
        (aten.binomial.default, (torch.rand(3),), 1),
        (aten._sample_dirichlet.default, (), 0),
        (aten.normal.Tensor_float, (), None),
    ],
)
def test_only_the_parameters_of_a_draw_that_jumps_are_followed(operator, second, place):
    assert parameter_of(operator, (torch.rand(3), *second)) == place
