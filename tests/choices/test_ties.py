"""Choices that the target itself makes."""

import itertools

import pytest
import torch
from choosing import boxes_of, experts, nms, precise, scored, spiking
from torch.utils.checkpoint import checkpoint
from trials import CPU, caveats, declare, judged, kinds, planted, traced, trial

from torchqual import Sweep, aoti, inductor
from torchqual.declare.subject import Subject
from torchqual.judge import Judgement
from torchqual.record.bits import same_leaves
from torchqual.record.reference import record_reference
from torchqual.trial.sweeps.sweep import Sweeping, sweep

CHOICES = {
    "argmax": lambda y: y.argmax(-1),
    "argmin of the other axis, as bytes": lambda y: y.T.argmin(0, keepdim=True).to(torch.uint8),
    "max": lambda y: tuple(y.softmax(-1).max(-1)),
    "topk": lambda y: tuple(y.topk(5)),
    "unsorted topk": lambda y: y.topk(5, sorted=False).indices,
    "sort": lambda y: y[:, 0].argsort(descending=True, stable=True),
    "median": lambda y: y.median(-1).indices,
    "threshold": lambda y: y.sigmoid() > 0.6,
    "threshold at zero": lambda y: y >= 0,
    "two scores": lambda y: y[:, 1:] < y[:, :-1],
    "pixels": lambda y: (y.sigmoid() * 255).round_().to(torch.uint8).T,
    "truncation": lambda y: (y * 20).long(),
    "coordinates past bf16's whole numbers": lambda y: (y * 1000).round().long(),
    "stable order of many equals": lambda y: y.relu().argsort(stable=True),
    "floor": lambda y: (y * 20).floor(),
    "sign": lambda y: y.sign(),
    "bins": lambda y: torch.bucketize(y, torch.tensor([-0.5, 0.0, 0.25, 1.0]).to(y)),
    "inverse of a distribution": lambda y: torch.searchsorted(y.softmax(-1).cumsum(-1), y[:, :3].sigmoid()),
    "exact scores among rounded edges": lambda y: torch.searchsorted(
        y.softmax(-1).cumsum(-1), torch.linspace(0, 1, 9).to(y).repeat(len(y), 1)
    ),
    "nms": lambda y: nms(*boxes_of(y[:300]), 0.5),
}


def spoilt_weights(model):
    model.scores[3].weight[:, :2] = 0


@pytest.mark.parametrize("name", CHOICES)
def test_ties_are_admitted_and_wrong_scores_are_not(name):
    declared = scored(CHOICES[name])
    right = judged(declared, precise())
    assert (right.findings, caveats(right) - {"barely_compiled"}) == ([], set())
    assert 0 < right.ties.admitted == sum(site.admitted for site in right.ties.sites)
    assert right.ties.sites[0].file == __file__
    assert judged(declared, precise(change=spoilt_weights)).failures


@pytest.mark.parametrize(
    ("choose", "fault"),
    [
        (lambda y: y.relu() > 0, torch.ones_like),
        (lambda y: y.relu() > 1e-3, torch.ones_like),
        (lambda y: y.clamp(-0.25, 0.25) < 0.2495, torch.ones_like),
        (lambda y: y == y.amax(-1, keepdim=True), torch.zeros_like),
        (lambda y: y.relu().sign(), torch.ones_like),
        (lambda y: (2 * y.clamp(-1, 1)).floor(), lambda levels: levels.clamp_max(1)),
        (lambda y: y.clamp_max(0).argmax(-1), None),
        (lambda y: y.relu().argsort(stable=True), None),
    ],
    ids=["at zero", "near zero", "clamped", "peaks", "sign", "top level", "the last of equals", "unstable order"],
)
def test_exact_scores_at_a_tie_excuse_only_as_many_flips_as_golden_has(choose, fault):
    def take_the_last(model):
        model.choose = lambda y: 18 - choose(y.flip(-1))

    declared = scored(choose, rows=1024)
    assert not judged(declared, precise()).findings
    assert ("error", "choice") in kinds(judged(declared, precise(fault) if fault else precise(change=take_the_last)))


@pytest.mark.parametrize(
    "choose",
    [
        lambda y: y.cummax(-1).indices,
        lambda y: torch.nn.functional.max_pool2d(y[None], 2, return_indices=True)[1],
        lambda y: y.relu().bool(),
    ],
    ids=["cummax", "pooling", "bool"],
)
def test_an_operator_that_is_not_watched_may_flip_about_as_often_as_in_golden(choose):
    right = judged(scored(choose), precise())
    assert (right.findings, caveats(right)) == ([], {"choices_unseen"})

    def rows_swapped(chosen):
        return torch.cat([chosen[..., :64, :].flip(-2), chosen[..., 64:, :]], -2)

    assert kinds(judged(scored(choose), precise(rows_swapped))) == {("error", "values")}


def test_ties_are_admitted_in_a_model_that_draws_a_number_and_never_uses_it():
    def labels(y):
        torch.rand([])  # as a layer does for LayerDrop, before it asks whether it is training
        return y.argmax(-1)

    def compiled_as(choose):
        return judged(scored(labels, rows=1024), precise(change=lambda model: setattr(model, "choose", choose)))

    right = compiled_as(CHOICES["argmax"])
    assert not right.findings
    assert right.ties.admitted
    assert compiled_as(lambda y: y.argmax(-1).index_fill(0, torch.arange(3), 0)).failures


def test_the_operators_that_inference_mode_keeps_whole_are_watched():
    def choose(y):
        with torch.inference_mode():
            return y[:, 0].argsort(), (y * 20).to(torch.int32)

    right = judged(scored(choose), precise())
    assert not right.findings
    assert {site.operator for site in right.ties.sites if site.admitted} == {"sort", "_to_copy"}


@pytest.mark.parametrize("count", [1, 16])
def test_fewer_wrong_labels_than_ties_fail(count):
    def second_best(y):
        """Where that is no tie, but as near to one as these scores come without being one."""
        best, labels = y.topk(2)
        gaps = best[:, 0] - best[:, 1]
        wrong = gaps.masked_fill(gaps < 0.08, 9).topk(count, largest=False).indices
        return labels[:, 0].index_put((wrong,), labels[wrong, 1])

    declared = scored(CHOICES["argmax"], rows=8192)
    assert judged(declared, precise()).ties.admitted > 16
    found = judged(declared, precise(change=lambda model: setattr(model, "choose", second_best)))
    assert kinds(found) == {("error", "choice")}
    assert found.reference.sites[0].wrong.places == count


def test_an_image_that_is_a_little_too_dark_fails():
    found = judged(scored(CHOICES["pixels"]), precise(lambda image: image - 2))
    assert kinds(found) == {("error", "choice")}


def test_a_ranking_with_one_entry_twice_fails():
    def repeated(result):
        result[1][:, 1] = result[1][:, 0]
        return result

    assert judged(scored(CHOICES["topk"]), precise(repeated)).failures


@pytest.mark.parametrize("fault", [lambda kept: kept[1:], lambda kept: kept.roll(1)], ids=["lost", "order"])
def test_a_wrong_suppression_fails(fault):
    assert judged(scored(CHOICES["nms"]), precise(fault)).failures


@pytest.mark.parametrize(
    ("function", "fault"),
    [
        (lambda x: (x * 7).long() // 3, lambda out: out + (torch.arange(out.numel()) == 5)),
        (lambda x: (x.long() % 4).topk(3).indices, lambda out: out.flip(0)),
        (lambda x: x.clamp_max(3).argmax(), lambda out: out + 1),
        (lambda x: (x / 2).floor(), lambda out: out - (torch.arange(out.numel()) == 4).float()),
    ],
    ids=["arithmetic", "ranked integers", "the first of equals", "whole floats"],
)
def test_what_is_exact_stays_exact(function, fault):
    declared = declare(lambda: function, lambda: [torch.arange(64.0)])
    assert not judged(declared, planted(lambda f, x: f(x))).findings
    assert kinds(judged(declared, planted(lambda f, x: fault(f(x))))) == {("error", "values")}


def test_ties_that_fall_otherwise_in_each_repeat_are_admitted():
    signs = itertools.cycle([1, -1])

    def unsteady(model):
        model.choose = torch.compiler.disable(lambda y: (y + next(signs) * 1e-3 * torch.arange(19).cos()).argmax(-1))

    assert not judged(scored(CHOICES["argmax"]), precise(change=unsteady)).findings


def detections(y):
    boxes, scores = boxes_of(y)
    likely = scores > 0.45
    boxes, scores = boxes[likely], scores[likely]
    kept = nms(boxes, scores, 0.5)
    return {"boxes": boxes[kept], "scores": scores[kept]}


@pytest.mark.internals
def test_torchvisions_own_suppression_is_watched():
    ops = pytest.importorskip("torchvision.ops")
    declared = scored(lambda y: ops.nms(*(each.float() for each in boxes_of(y)), 0.5), rows=300)
    right = judged(declared, precise())
    assert not right.findings
    assert right.ties.admitted
    assert judged(declared, precise(lambda kept: kept[1:])).failures


@pytest.mark.internals
def test_a_detectors_length_and_order_are_read_from_its_kernels():
    declared = scored(detections, rows=400, calls=2)
    right = judged(declared, inductor())
    assert (right.findings, caveats(right) - {"barely_compiled"}) == ([], set())
    assert {site.operator for site in right.ties.sites if site.admitted} == {"gt", "nms"}

    def last_lost(model, example):
        compiled = inductor()(model, example)
        return lambda x: {name: each[1:] for name, each in compiled(x).items()}

    assert kinds(judged(declared, last_lost)) == {("structure", "shape")}


@pytest.mark.internals
@pytest.mark.parametrize("recipe", [inductor, aoti])
def test_what_follows_a_routing_is_judged_with_the_same_routes(recipe):
    right = judged(experts(), recipe())
    assert (right.findings, caveats(right)) == ([], set())
    assert right.ties.admitted


def test_a_fault_far_smaller_than_a_flipped_route_fails():
    def one_token_off(model, example):
        compiled = inductor()(model, example)
        return lambda x: compiled(x) + 0.25 * (torch.arange(512) == 100)[:, None].to(x)

    assert kinds(judged(experts(), one_token_off)) == {("error", "values")}


def test_routed_gradients_are_judged_with_the_same_routes():
    right = judged(experts(gradients=True), inductor())
    assert (right.findings, caveats(right)) == ([], set())
    assert right.ties.admitted


def test_a_gradient_that_is_nearer_to_golden_than_eagers_flips_leave_it_passes():
    def hinge(x, margin=1.0):
        return (margin - (x + 0.3) * 3.3).relu()

    def widened(**changes):
        return lambda model, example: traced(lambda x: hinge(x.float(), **changes).to(x))

    declared = declare(lambda: hinge, lambda: [(0.07 * torch.randn(64, 64)).bfloat16()], gradients=True)
    assert not judged(declared, widened()).findings
    assert ("gradients", "gradient") in kinds(judged(declared, widened(margin=1.03)))


def test_ties_in_a_surrogate_gradient_raise_no_alarm_and_another_window_fails():
    def wider(model, example):
        model.choose = lambda current: spiking(current, window=0.8)
        return traced(model)

    declared = scored(spiking, rows=200, gradients=True)
    assert not judged(declared, inductor()).findings
    assert kinds(judged(declared, wider)) == {("gradients", "gradient")}


def test_a_checkpoint_repeats_its_choices_in_golden_too():
    def checkpointed(current):
        return checkpoint(spiking, current, use_reentrant=False)

    plain, again = (
        record_reference(Subject(scored(each, rows=200, gradients=True), CPU)).golden.calls[0].gradients
        for each in (spiking, checkpointed)
    )
    assert same_leaves(plain, again)


def test_a_runtime_that_hides_its_routes_gets_a_caveat():
    right = judged(experts(), precise())
    assert (right.findings, caveats(right)) == ([], {"choices_unseen"})
    assert judged(experts(), precise(lambda out: out * 1.1)).failures


def test_a_runtime_that_shows_only_what_it_looks_up_by_its_choices_gets_a_caveat():
    declared = scored(lambda y: 1000 + y.topk(5).indices[:, :3])
    right = judged(declared, precise())
    assert (right.findings, caveats(right)) == ([], {"choices_unseen"})
    assert judged(declared, precise(lambda ids: ids.flip(-1))).failures


def test_a_ranking_with_one_wrong_place_in_every_row_does_not_pass_as_unseen():
    def last_wrong(ids):
        return torch.cat([ids[:, :-1], 1 + ids[:, -1:]], 1) % 60

    declared = scored(lambda y: y.topk(40).indices, rows=256, width=60)
    assert not judged(declared, precise()).findings
    assert judged(declared, precise(last_wrong)).failures


def test_labels_that_it_does_show_stay_strict_beside_those():
    def sixteen_wrong(result):
        return result[0], torch.cat([(result[1][:16] + 1) % 19, result[1][16:]])

    declared = scored(lambda y: (1000 + y.topk(5).indices[:, :3], y.argmin(-1)))
    assert not judged(declared, precise()).findings
    assert judged(declared, precise(sixteen_wrong)).failures


def test_a_sweep_admits_ties_too():
    declared = scored(CHOICES["topk"], sweep=Sweep(sizes={"rows": (500, 3000)}, axes={0: {0: "rows"}}, examples=3))
    sweeping, judgement = Sweeping(trial(declared, precise())), Judgement()
    judgement.run(sweep, sweeping)
    assert sweeping.tried
    assert not judgement.findings
