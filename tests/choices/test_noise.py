"""Each choice is judged by the noise of its own scores, and not by that of larger or of exact ones."""

import pytest
import torch
from choosing import Scored, precise, rounding_otherwise, scored
from trials import declare, judged, kinds

from torchqual import inductor
from torchqual.record.bits import sample_of

SMALL = 7


def one_small_row(y):
    return y * torch.where(torch.arange(len(y)) == SMALL, 1 / 300, 1).to(y)[:, None]


def one_small_channel(y):
    return one_small_row(y.T).T


def in_that_row(fault):
    return lambda chosen: chosen.index_copy(0, torch.tensor([SMALL]), fault(chosen[SMALL, None]))


def a_few_in_that_channel(fault):
    return lambda chosen: torch.cat([in_that_row(fault)(chosen[:4].T).T, chosen[4:]])


@pytest.mark.parametrize(
    ("choose", "fault"),
    [
        (lambda y: one_small_row(y).argmax(-1), in_that_row(lambda label: (label + 1) % 19)),
        (lambda y: one_small_row(y).T.argmin(0), in_that_row(lambda label: (label + 1) % 19)),
        (lambda y: one_small_row(y).topk(5).indices, in_that_row(lambda labels: labels.flip(-1))),
        (lambda y: one_small_row(y) > 0, in_that_row(torch.logical_not)),
        (lambda y: one_small_channel(y) > 0, a_few_in_that_channel(torch.logical_not)),
        (lambda y: one_small_channel(y).sign().long(), a_few_in_that_channel(torch.neg)),
    ],
    ids=["label", "other axis", "ranking", "row of a mask", "channel of a mask", "sign"],
)
def test_a_wrong_choice_among_far_smaller_scores_is_no_tie(choose, fault):
    declared = scored(choose, rows=1024)
    right = judged(declared, precise(change=rounding_otherwise))
    assert not right.findings
    assert right.ties.admitted
    assert kinds(judged(declared, precise(fault, rounding_otherwise))) == {("error", "choice")}


def test_a_real_compile_of_rows_of_every_size_passes():
    def labels(y):
        return (y * torch.logspace(-4, 0, len(y))[:, None].to(y)).topk(3).indices

    right = judged(scored(labels), inductor())
    assert not right.findings
    assert right.ties.admitted


@pytest.mark.parametrize(
    ("choose", "rows", "seed"),
    [
        (lambda y: y[:, :1] * y[:, 1:] > 0, 4096, 0),
        (lambda y: ((6 * y).softmax(-1) * y.flip(-1)).argsort(-1), 4096, 0),
        (lambda y: y[:, :1].expand(-1, 32) > 0, 4096, 0),
        (lambda y: (y - 0.5).relu() > 1e-3, 20, 7),
        (lambda y: y * torch.logspace(-4, 0, 19).to(y) > 0, 4096, 0),
    ],
    ids=["a gate near zero", "one large weight", "flat rows", "mostly exact zeros", "a sample of one column"],
)
def test_scores_that_are_small_by_chance_keep_the_noise_of_their_terms(choose, rows, seed):
    def model():
        torch.manual_seed(seed)
        return Scored(choose).bfloat16()

    inputs = [torch.randn(rows, 32, generator=torch.Generator().manual_seed(seed)).bfloat16()]
    right = judged(declare(model, lambda: inputs), precise(change=rounding_otherwise))
    assert not right.findings
    assert right.ties.admitted


def comparing_with(moved):
    """A kernel that widens the scores and leaves the number as it is, as torch 2.11's do."""

    def change(graph):
        for node in [each for each in graph.nodes if each.target is torch.ops.aten.ge.Scalar]:
            with graph.inserting_before(node):
                wide = graph.call_function(torch.ops.prims.convert_element_type.default, (node.args[0], torch.float32))
            node.args = wide, node.args[1] * moved

    return inductor(options={"post_grad_custom_post_pass": change})


@pytest.mark.internals
def test_a_threshold_that_16_bits_cannot_hold_may_be_rounded_or_not():
    def counts(y):
        return (y >= 0.7).sum(-1), torch.where(y @ (300 * torch.eye(19).to(y)) >= 301, y + 1, 0)

    declared = scored(counts)
    assert not judged(declared, comparing_with(1)).findings
    assert ("kernels", "kernel") in kinds(judged(declared, comparing_with(1.02)))


def test_a_remainder_may_wrap_on_either_side_of_a_tie_and_keeps_its_golden():
    def wrapped(y):
        return (3 * y).remainder_(1), y.fmod(y.flip(-1).abs() + 0.1), y % -0.3, y.fmod(torch.inf)

    def unwrapped(model, example):
        compiled = inductor()(model, example)
        return lambda x: ((out := compiled(x))[0] + (out[0] < 0.2), *out[1:])

    declared = scored(wrapped, rows=64)
    right = judged(declared, inductor())
    assert (right.findings, right.caveats) == ([], [])
    assert {site.operator for site in right.ties.sites if site.admitted} == {"remainder", "fmod"}
    assert kinds(judged(declared, unwrapped)) == {("error", "values")}


@pytest.mark.parametrize("width", [2, 3, 19, 21, 768])
def test_a_sample_meets_every_column(width):
    for rows in (4096, 3 * 4096 // width, 3 * 4096):
        assert len(sample_of(torch.arange(width).expand(rows, -1)).unique()) == width
