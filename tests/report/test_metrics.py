"""Task metrics: their values, their mistakes, and real runs in which they catch a fault."""

import math
import re
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch
from projects import UNTIMED, qualify, write
from skimage.metrics import peak_signal_noise_ratio
from torch.nn import functional as F
from trials import declare, kinds, swept, traced

from torchqual import Bounds, DeclarationError, Lossy, Sweep, Variant
from torchqual._util.tree import flatten
from torchqual.comparison.metrics import IncomparableError, built_in, checked_metrics, score
from torchqual.metrics import Metric, agreement, cosine, kl, psnr
from torchqual.report import baseline

GENERATOR = torch.Generator().manual_seed(0)
EAGER = [torch.randn(rows, 7, generator=GENERATOR).double() for rows in (40, 10)]
NOISY = [each + 0.5 * torch.randn(each.shape, generator=GENERATOR) for each in EAGER]
X = EAGER[1]


def scored(metric, candidate, eager):
    return score(metric, list(map(flatten, candidate)), list(map(flatten, eager)))


def test_each_value_is_over_all_rows_of_all_inputs(monkeypatch):
    monkeypatch.setattr(built_in, "BLOCK", 64)
    ours, theirs = torch.cat(NOISY), torch.cat(EAGER)
    divergence = F.kl_div(ours.log_softmax(-1), theirs.softmax(-1), reduction="batchmean")
    expected = [
        (agreement(), (ours.argmax(-1) == theirs.argmax(-1)).double().mean()),
        (cosine(), F.cosine_similarity(ours, theirs).mean()),
        (cosine(at_least=0.1, combine="worst"), F.cosine_similarity(ours, theirs).min()),
        (kl(), divergence),
        (psnr(), peak_signal_noise_ratio(theirs.numpy(), ours.numpy(), data_range=float(theirs.max() - theirs.min()))),
        (psnr(data_range=255), peak_signal_noise_ratio(theirs.numpy(), ours.numpy(), data_range=255)),
    ]
    assert [scored(metric, NOISY, EAGER).value for metric, _ in expected] == pytest.approx(
        [float(value) for _, value in expected]
    )
    probabilities = ([each.softmax(-1).T for each in side] for side in (NOISY, EAGER))
    assert scored(kl(dim=0), *probabilities).value == pytest.approx(float(divergence))


@pytest.mark.parametrize("mask", [-math.inf, torch.finfo(torch.float32).min])
@pytest.mark.parametrize("metric", [agreement(), cosine(), kl(), psnr()], ids=lambda metric: metric.name)
def test_a_mask_hides_no_fault_and_is_none(metric, mask):
    masked = ([F.pad(each, (0, 2), value=mask) for each in side] for side in (NOISY, EAGER))
    assert scored(metric, *masked).value == pytest.approx(scored(metric, NOISY, EAGER).value)


@pytest.mark.parametrize("metric", [agreement(at_least=1), cosine(at_least=1), kl(at_most=1e-9), psnr(at_least=300)])
def test_equal_outputs_pass_and_nan_does_not(metric):
    padded = F.pad(X, (0, 0, 0, 1))
    assert metric.admits(scored(metric, [padded], [padded]).value)
    assert not metric.admits(scored(metric, [torch.where(X.max() == X, math.nan, X)], [X]).value)


def test_labels_and_text_agree_one_by_one():
    assert scored(agreement(), [[1, 2, 3, 4]], [[1, 2, 3, 0]]).value == 0.75
    assert scored(agreement(at_least=1), ["yes", "no"], ["yes", "yes"]) == (0.5, "output", 2, 2)
    assert scored(agreement(output="output"), [["a", "b"]], [["a", "c"]]).value == 0.5


@pytest.mark.parametrize(
    ("output", "path"),
    [(0, "output[0]"), ("logits", "output[1]['logits']"), ("output[1]['hidden']", "output[1]['hidden']")],
)
def test_an_output_is_chosen_by_position_name_or_path(output, path):
    found = scored(cosine(output=output), [(X, {"logits": -X, "hidden": X})], [(X, {"logits": X, "hidden": X})])
    assert (found.path, found.value) == (path, pytest.approx(-1 if output == "logits" else 1))


def test_a_users_function_can_pool_the_calls_and_cannot_spoil_the_record():
    rows = Metric("rows", lambda ours, theirs: len(torch.cat([each.zero_() for each in ours])), combine="pooled")
    assert scored(rows, NOISY, EAGER).value == 50
    assert NOISY[0].any()


@pytest.mark.parametrize(
    ("metric", "result", "message"),
    [
        (cosine(), (X, X), r"`output=`; the outputs are output\[0\], output\[1\]"),
        (cosine(output="logit"), {"logits": X}, "no such output; the outputs are output.'logits'."),
        (cosine(output="x"), [{"x": X}, {"x": X}], "give the whole path"),
        (agreement(), X[:, :1], "has one entry"),
        (agreement(dim=2), X, "no axis 2"),
        (agreement(), X[:0], "nothing to score"),
        (kl(), X.long(), "floating-point"),
        (cosine(), "text", "real numbers"),
        (psnr(), torch.ones(3), "data_range"),
        (Metric("mine", lambda ours: 0), X, "mine raised TypeError"),
        (Metric("mine", lambda ours, theirs: None), X, "mine returned None"),
        (Metric("mine", lambda ours, theirs: ours[0], combine="pooled"), X, "return one"),
    ],
)
def test_a_metric_that_does_not_fit_the_output_says_why(metric, result, message):
    with pytest.raises(DeclarationError, match=message):
        scored(metric, [result], [result])


@pytest.mark.parametrize("candidate", [X[:1], {"other": X}])
def test_another_shape_is_the_candidates_fault(candidate):
    with pytest.raises(IncomparableError):
        scored(cosine(), [candidate], [X])


@pytest.mark.parametrize(
    ("declaring", "message"),
    [
        (lambda: agreement(at_least=99), "such as 0.99"),
        (lambda: kl(at_most=math.nan), "at_most is nan"),
        (lambda: cosine(combine="pooled"), "combine is"),
        (lambda: cosine(combine="worst"), "to know the worst"),
        (lambda: psnr(output=1.5), "output is 1.5"),
        (lambda: Metric(abs, "name"), "a name and a function"),
        (lambda: Metric("m", abs, at_least=2, at_most=1), "no value could pass"),
        (lambda: checked_metrics(agreement()), "give a list"),
        (lambda: checked_metrics([agreement]), "call the metric"),
        (lambda: checked_metrics([abs]), "wrap your function"),
        (lambda: checked_metrics([kl(), kl()]), "`name` of its own"),
        (lambda: Lossy(abs, agreement()), "needs a budget"),
        (lambda: Lossy(abs, []), "needs a budget"),
        (lambda: Lossy(abs, [Bounds(max=1), Bounds(mean=1)]), "several Bounds"),
    ],
)
def test_a_wrong_declaration_is_refused_at_once(declaring, message):
    with pytest.raises(DeclarationError, match=message):
        declaring()


def test_a_sweep_holds_no_single_input_to_a_metric():
    many_rows = Metric("rows", lambda ours, theirs: len(ours), at_least=8)
    declared = declare(sweep=Sweep(sizes={"rows": (1, 3)}, axes={0: {0: "rows"}}, examples=1))
    assert kinds(swept(declared, Variant(traced, lossy=Lossy(lambda model: model, many_rows)))[0]) == set()


SUITE = """
from torchqual.metrics import Metric, agreement, cosine, kl

def rounded(levels):
    def step(model):
        for weight in model.parameters():
            weight.data = (weight.data * levels).round() / levels
        return model
    return step

def largest(ours, theirs):
    return (ours - theirs).abs().max()

class Scored(Net):
    metrics = [cosine(at_least=0.999)]
    variants = {
        "coarse": Variant(traced, lossy=Lossy(rounded(8), Bounds(relative_rms=0.9))),
        "fine": Variant(traced, lossy=Lossy(rounded(999), [Bounds(max=1), kl(at_most=1e-5)])),
        "wrong": off_by(1e-3),
    }

class Budgeted(Net):
    variants = {"over": Variant(traced, lossy=Lossy(rounded(8), [kl(at_most=1e-5), agreement()]))}

class Reversed(Net):
    metrics = [Metric("largest", largest, at_least=0.1)]
    variants = {"reversed": traced}

class Unlisted(Net):
    metrics = agreement(at_least=0.9)
    variants = {"unlisted": traced}
"""


@pytest.fixture(scope="module")
def ran(tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    write(folder, SUITE)
    manual = (Path(__file__).parents[2] / "docs/metrics.md").read_text()
    (folder / "test_manual.py").write_text(re.search(r"```python\n(.*?)```", manual, re.DOTALL)[1])
    return qualify(folder, *UNTIMED, "--junitxml=junit.xml")


def test_the_manuals_example_qualifies_and_shows_its_values(ran):
    jit, int8 = ran.result("jit"), ran.result("int8")
    assert (jit.verdict, int8.verdict) == ("qualified", "qualified")
    assert [(each.name, each.scores) for each in int8.metrics] == [
        ("agreement", 1024),
        ("cosine", 1024),
        ("top 3", 1024),
    ]
    assert int8.metrics[1].value < jit.metrics[1].value == pytest.approx(1)
    assert 0 < int8.lossy_metrics[0].value < 1e-4
    assert jit.loss < 1e-6 < 1e-3 < int8.loss < 1e-2
    assert jit.weight_bytes == 4 * 650
    assert f"{int8.metrics[0].value:.4g}" in (ran.folder / "qualification.html").read_text()
    junit = ElementTree.parse(ran.folder.parent / "junit.xml").iter("property")
    assert ("torchqual.metric.cosine", str(int8.metrics[1].value)) in {
        (each.get("name"), each.get("value")) for each in junit
    }


def test_a_metric_catches_a_loss_that_the_rule_and_the_budget_admit(ran):
    assert (ran.kinds("coarse"), ran.verdicts["fine"]) == ({"metrics": {"budget"}}, "qualified")
    assert [each.held for each in ran.result("coarse").metrics] == [False]


def test_a_good_metric_excuses_no_wrong_output(ran):
    assert (ran.kinds("wrong"), ran.result("wrong").metrics[0].held) == ({"error": {"values"}}, True)


def test_metrics_can_be_a_lossy_steps_whole_budget(ran):
    assert ran.kinds("over") == {"lossy_budget": {"budget"}}
    assert [each.held for each in ran.result("over").lossy_metrics] == [False, True]
    assert ran.result("int8").margin > 0


@pytest.mark.parametrize("variant", ["reversed", "unlisted"])
def test_a_misused_metric_proves_nothing(ran, variant):
    assert (ran.verdicts[variant], {each.kind for each in ran.findings(variant)}) == ("incomplete", {"declaration"})


@pytest.mark.parametrize(
    ("change", "topics"),
    [
        (lambda declared: declared.metrics.pop(), ["vanished"]),
        (lambda declared: setattr(declared.metrics[0], "at_least", 0.5), ["limit"]),
        (lambda declared: setattr(declared.metrics[0], "at_least", 0.99), []),
        (lambda declared: setattr(declared.lossy_metrics[0], "at_most", None), ["limit"]),
    ],
)
def test_a_baseline_guards_the_metrics(ran, change, topics):
    new = ran.report
    change(next(each for each in new.results if each.variant == "int8").declared)
    assert [each.kind for each in baseline.diff(ran.report, new) if each.regression] == topics
