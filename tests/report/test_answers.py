"""Which variant, and how much a pass means, from a real report whose figures are then changed."""

import copy
from pathlib import Path

import pytest
from msgspec.structs import replace
from projects import UNTIMED, qualify, write

from torchqual.findings import Caveat, CaveatKind, Status
from torchqual.report import github, html, terminal, text
from torchqual.report.answers import cures
from torchqual.report.answers.variants import models_of, pace_of
from torchqual.report.measured import KernelError, Kernels, MetricValue, Slowdown, Slowdowns, Ties, TieSite
from torchqual.report.model import Verdict
from torchqual.report.serialise import read_report

GPU = read_report(Path(__file__).parents[2] / "reports/gpu")
PACKAGED = next(each for each in GPU.results if each.variant == "aoti")
BASE = replace(PACKAGED, loss=0.01, weight_bytes=1000, picture=None, provenance=None)
LONG = "<b>$x^$" + "W" * 150


def variant(name, *, slower=1.0, cold=1.0, wider=1.0, **changes):
    latency, startup = copy.deepcopy((BASE.latency, BASE.startup))
    latency.compiled.median_s *= slower
    latency.compiled.samples_s = [each * slower for each in latency.compiled.samples_s]
    latency.speedup /= slower
    spread = 1.04 * wider  # not the measured one, which each new run changes
    latency.speedup_interval = latency.speedup / spread, latency.speedup * spread
    startup.cold_s *= cold
    return replace(
        BASE, **{"id": f"a.py::Matting[{name}]", "variant": name, "latency": latency, "startup": startup} | changes
    )


def report_of(*results, **environment):
    run = copy.deepcopy(GPU.runs[0])
    run.environment, run.collected = replace(run.environment, **environment), [each.id for each in results]
    return replace(GPU, runs=[run], results=list(results))


def files(package, weights):
    def sized(size):
        return replace(PACKAGED.provenance.packages[0], size=size)

    return replace(PACKAGED.provenance, packages=[sized(package)], weights_files=weights and list(map(sized, weights)))


def agreeing(value, name="agreement"):
    return [
        MetricValue(
            name=name, at_least=0.9, at_most=None, path="output", value=value, held=True, scores=9, worst_call=1
        )
    ]


@pytest.mark.parametrize(
    ("best", "other", "beaten"),
    [
        ({}, {"slower": 1.5}, True),
        ({}, {"slower": 1.15}, True),
        ({"wider": 1.08}, {"slower": 1.15}, False),
        ({"wider": 1.2}, {"cold": 2}, False),
        ({}, {"wider": 1.2, "cold": 2}, False),
        ({}, {"loss": 0.05}, True),
        ({}, {"cold": 2}, True),
        ({"provenance": files(3, [200])}, {"provenance": files(4, [300])}, True),
        ({"provenance": files(3, [200])}, {"provenance": files(4, [100]), "slower": 1.5}, False),
        ({"provenance": files(3, None)}, {"provenance": files(4, None)}, False),
        ({"metrics": agreeing(0.99)}, {"metrics": agreeing(0.95)}, True),
        ({}, {"slower": 1.01, "cold": 1.1}, False),
        ({}, {"slower": 1.5, "loss": 0.001}, False),
        ({}, {"slower": 1.5, "weight_bytes": 500}, False),
        ({}, {"slower": 1.5, "cold": 0.5}, False),
        ({"metrics": agreeing(0.95)}, {"slower": 1.5, "metrics": agreeing(0.99)}, False),
        ({"verdict": Verdict.FAILED}, {"slower": 1.5}, False),
        ({"caveats": [Caveat(CaveatKind.NO_GOLDEN, "")]}, {"slower": 1.5}, False),
        ({"latency": None}, {"loss": 0.05}, False),
    ],
)
def test_a_variant_is_beaten_only_where_it_is_better_in_nothing(best, other, beaten):
    (model,) = models_of(report_of(variant("best", **best), variant("other", **other)))
    assert [row.beaten_by and row.beaten_by.variant for row in model.rows] == [None, "best" if beaten else None]


def test_each_view_names_a_variant_that_is_not_faster():
    paces = {"quick": 1, "even": BASE.latency.speedup, "slow": 4}
    report = report_of(*(variant(name, slower=factor) for name, factor in paces.items()))
    assert [pace_of(each.latency) for each in report.results] == ["faster", "no faster", "slower"]
    assert [line.rpartition(": ")[2] for line in text.pace_lines(report)] == ["Matting[slow]", "Matting[even]"]
    for view in ("\n".join(terminal.summary(report)), github.job_summary(report)):
        assert view.count("(slower)") == view.count("(within noise)") == 1
    not_faster = {each.variant for each in GPU.results if pace_of(each.latency) != "faster"}
    assert not_faster == {"feed_forward", "feed_forward_graphs"}


def test_each_view_marks_an_unsteady_timing():
    report = report_of(variant("steady"), variant("quick", wider=1.2), variant("even", slower=1.3, wider=1.2))
    assert [line.rpartition(": ")[2] for line in text.pace_lines(report)] == ["Matting[quick], Matting[even]"]
    for view in ("\n".join(terminal.summary(report)), github.job_summary(report)):
        assert (view.count("(unsteady)"), view.count("(within noise)")) == (2, 0)


@pytest.mark.parametrize(
    ("slower", "interval", "pace"),
    [(1, (1.1, 2), "faster"), (1, (0.9, 2), "no faster"), (4, (0.3, 0.9), "slower"), (4, (0.3, 1.1), "no faster")],
)
def test_a_variant_is_faster_or_slower_only_if_a_repeat_would_be_too(slower, interval, pace):
    assert pace_of(replace(variant("one", slower=slower).latency, speedup_interval=interval)) == pace


@pytest.mark.parametrize(
    ("compiled_ms", "pace"),
    [
        ([48, 42, 50, 31, 32, 32, 32], "faster"),
        ([48, 99, 50, 31, 32, 32, 32], "no faster"),
        ([62, 72, 47, 40, 41, 42, 41], "no faster"),
    ],
)
def test_one_round_that_is_narrowly_lost_does_not_hide_a_speed_up(compiled_ms, pace):
    latency = variant("one").latency
    latency.eager.samples_s = [each / 1000 for each in (62, 72, 47, 40, 41, 42, 41)]
    latency.compiled.samples_s = [each / 1000 for each in compiled_ms]
    assert pace_of(latency) == pace


def test_an_older_report_that_left_out_an_accuracy_check_is_no_plain_pass():
    checks = [replace(each, status=Status.DESELECTED) if each.name == "error" else each for each in BASE.checks]
    report = report_of(variant("partial", checks=checks))
    assert (text.overall(report_of(BASE)), text.overall(report) == "qualified") == ("qualified", False)
    assert [each.kind for each in text.presented(report).results[0].caveats] == ["check_deselected"]


def test_every_caveat_has_a_cure_and_one_without_is_still_shown(monkeypatch):
    assert all(map(cures.cure_of, CaveatKind))
    monkeypatch.setattr(cures, "CURES", {})
    report = report_of(variant("weak", caveats=[Caveat(CaveatKind.NO_GOLDEN, "why")], latency=None, outputs=None))
    for view in (
        terminal.summary(report),
        github.annotations(report),
        [github.job_summary(report)],
        [html.render(report)],
    ):
        assert any("why" in line for line in view)


def overflowing(page):
    """With everything unfolded: what reaches past its card or the window, or scrolls sideways."""
    return page.evaluate(
        """() => {
        for (const each of document.querySelectorAll("details:not([hidden])")) each.open = true;
        const cards = [...document.querySelectorAll(".card")].filter(card => card.scrollWidth > card.clientWidth);
        const wide = document.documentElement.scrollWidth > innerWidth ? ["the page"] : [];
        return [...wide, ...cards.map(card => card.id || card.className)];
        }"""
    )


@pytest.fixture(scope="module")
def many(browser, tmp_path_factory):
    """200 variants of two classes of one name. The failed one has a long text in every place."""
    slowdown = Slowdown(reason=LONG, file=LONG, line=3, count=2, advice=LONG)
    depth = [KernelError(1, LONG, LONG, 0.5, False), KernelError(2, LONG, LONG, float("inf"), True)]
    site = TieSite(operator=LONG, file=LONG, line=1, choices=90, admitted=3, shares=[2, 1, *[0] * 8])
    failed = variant(
        LONG,
        verdict=Verdict.FAILED,
        reason=LONG,
        about=LONG,
        metrics=agreeing(0.95, LONG),
        slowdowns=Slowdowns(graph_breaks=[slowdown], recompiles=[slowdown], cuda_graphs=[slowdown]),
        kernels=Kernels(
            total=2, judged=2, buffers=2, graphs=1, shapes=1, seconds=1, peak_bytes=0, wrong=[], depth=depth
        ),
        ties=Ties(admitted=3, sites=[site]),
    )
    weak = variant("weak", caveats=[Caveat(CaveatKind.NO_GOLDEN, LONG)], slower=4)
    others = [variant(f"v{at}", id=f"b/test_b.py::Matting[v{at}]", slower=1 + at / 999) for at in range(198)]
    path = tmp_path_factory.mktemp("many") / "page.html"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(html, "MOST_DRAWN", 2)
        path.write_text(html.render(replace(report_of(*others, weak, failed), verdict=Verdict.FAILED)))
    return path


@pytest.fixture
def page(browser, many):
    page, errors = browser.new_page(offline=True), []
    page.on("pageerror", errors.append)
    page.on("console", lambda message: errors.append(message.text))
    page.goto(many.as_uri())
    yield page
    page.close()
    assert not errors


def test_200_variants_open_folded_and_can_be_filtered(page, many):
    def shown():
        return [page.locator(f"{part}:visible").count() for part in ("[data-words]", "details[data-result]", ".model")]

    assert many.stat().st_size < 5e6
    assert (shown(), page.locator("details[open]").count()) == ([200, 200, 2], 1)
    for words, show, expected in (
        ("TEST_B v19", "", [9, 9, 1]),
        ("no_golden", "", [1, 1, 1]),
        ("", "failed", [1, 1, 1]),
        ("", "not faster", [1, 1, 1]),
        ("v1", "with caveats", [0, 0, 0]),
        ("", "", [200, 200, 2]),
    ):
        page.fill("[name=words]", words)
        page.select_option("[name=show]", show)
        assert shown() == expected
    page.click("[data-words] [href='#result-150']")
    assert page.locator("#result-150 h3").first.is_visible()
    page.goto(f"{many.as_uri()}#result-160")
    assert page.locator("#result-160 h3").first.is_visible()


def test_nothing_overflows_and_users_text_stays_text(page):
    page.fill("[name=words]", "a.py")
    for width in (320, 700, 900, 1280):
        page.set_viewport_size({"width": width, "height": 700})
        assert overflowing(page) == []
    assert page.locator("b").count() == 0
    assert page.inner_text("#result-1 .about") == LONG
    assert (
        page.evaluate("[...document.querySelectorAll('#result-1 img')].map(each => each.naturalWidth > 0)")
        == [True] * 3
    )


def test_namesakes_are_told_apart_and_each_term_is_explained(page):
    assert page.locator(".model h2").all_text_contents() == ["Matting (b/test_b.py)", "Matting (a.py)"]
    assert page.evaluate("[...document.querySelectorAll('.term')].every(term => term.popoverTargetElement)")
    page.locator("header .term").first.click()
    assert page.locator("[popover]:visible").get_attribute("id") == "term-variant"


def test_details_give_way_to_the_size_limit_but_no_variant_does(monkeypatch):
    monkeypatch.setattr(html, "MOST_DRAWN", 0)
    report = report_of(*(variant(f"v{at}") for at in range(20)))
    monkeypatch.setattr(html, "MOST_TEXT_BYTES", limit := len(html.render(report)) * 2 // 3)
    page = html.render(report)
    assert (len(page.encode()) <= limit, page.count('id="result-')) == (True, 20)


SUITE = '''
TEXT = "first\\n::error::planted\\r  ::stop-commands::x\\n##[error]planted"

def raising(model, example):
    print(TEXT, file=sys.stderr)
    raise ValueError(TEXT + "\\x1b[2J")

class Documented(Net):
    """Stands in for <production>."""

class Loud(Documented):
    variants = {"plain": traced} | ({"raising": raising} if os.environ.get("TORCHINDUCTOR_PLANTED") else {})

    def test_mine(self, eager):
        print(TEXT, file=sys.stderr)
        if os.environ.get("TORCHINDUCTOR_PLANTED"):
            pytest.fail(TEXT, pytrace=False)
'''


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    write(folder, SUITE)
    before = qualify(folder, *UNTIMED, "-k", "not test_error", report="before")
    options = "--qualify-baseline=before", "--qualify-option=hf_token=opensesame1", "--qualify-option=width=3"
    return before, qualify(folder, *UNTIMED, *options, env={"GITHUB_ACTIONS": "true", "TORCHINDUCTOR_PLANTED": "1"})


def test_no_exception_or_output_issues_a_workflow_command(runs):
    lines = [line.lstrip() for line in runs[1].output.splitlines()]
    assert [line for line in lines if line.startswith("::")] == github.annotations(runs[1].report)
    assert sum("::error::planted" in line for line in lines) > 2
    assert not [line for line in lines if "\x1b" in line or ("##[" in line and not line.startswith("::"))]


def test_a_run_without_an_accuracy_check_does_not_end_in_a_plain_pass(runs):
    assert runs[0].status == 0
    assert f"= torchqual: {text.overall(runs[0].report)} =" in runs[0].output
    assert "= torchqual: qualified =" not in runs[0].output


def test_a_run_lists_how_its_environment_differs_from_the_baselines(runs):
    found = runs[1].report.runs[0].differences
    assert {each.partition(":")[0] for each in found} == {"TORCHINDUCTOR_PLANTED", "option hf_token", "option width"}
    assert found[0] in runs[1].output
    assert "opensesame1" not in (runs[1].folder / "qualification.json").read_text()


def test_the_docstring_comes_from_the_users_own_classes(runs):
    assert runs[0].result("plain").about == "Stands in for <production>."
