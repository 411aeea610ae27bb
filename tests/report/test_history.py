"""What changed between runs, from a real report whose figures are then changed."""

from pathlib import Path

import pytest
from test_answers import BASE, GPU, LONG, overflowing, report_of, variant

from torchqual.cli import main
from torchqual.report import baseline
from torchqual.report.history import tracks_of
from torchqual.report.model import Verdict
from torchqual.report.serialise import to_json


def nightly(*changes):
    """A report for each day, from that day's changes to the variant and to the environment."""
    reports = []
    for day, (figures, environment) in enumerate(changes, 1):
        reports.append(report := report_of(variant("v", **figures), commit=f"{day}" * 40, **environment))
        report.runs[0].id, report.runs[0].started = str(day), f"2026-01-0{day}T00:00:00+00:00"
    return reports


SAME, NEWER = ({}, {}), {"torch": "2.14.1"}


@pytest.mark.parametrize(
    ("days", "moves"),
    [
        ([SAME, ({"slower": 1.05, "cold": 1.1, "margin": BASE.margin - 0.02}, {}), SAME], []),
        (
            [SAME, SAME, ({"slower": 2}, NEWER), ({"slower": 2, "margin": 0.1}, NEWER)],
            [("latency", 2, True), ("margin", 3, True)],
        ),
        ([SAME, ({"cold": 0.5}, {})], [("cold start", 1, False)]),
        ([({"cold": 1.2**day}, {}) for day in range(5)], [("cold start", 4, True)]),
        ([SAME, ({"latency": None}, {}), ({"slower": 2}, {})], [("latency", 2, True)]),
        ([SAME, ({"slower": 2}, {"device_name": "another"}), SAME], []),
        ([SAME, ({"verdict": Verdict.FAILED}, {})], [("verdict", 1, True)]),
    ],
)
def test_history_names_the_first_run_in_which_each_figure_moved(days, moves):
    (track,) = tracks_of(nightly(*days)[::-1])
    assert [(move.figure, move.at, move.worse) for move in track.moves] == moves


def test_history_can_follow_the_version_of_torch():
    reports = nightly(({}, NEWER), ({"slower": 2}, {"torch": "2.9.0"}))
    assert [tracks_of(reports, order)[0].moves[0].worse for order in ("time", "torch")] == [True, False]


def test_the_history_command_draws_the_runs_and_says_what_differs(tmp_path, capsys, browser):
    files = [str(tmp_path / f"{day}.json") for day in range(2)]
    for file, report in zip(files, nightly(SAME, ({"slower": 2}, {"torch": LONG})), strict=True):
        Path(file).write_text(to_json(report))
    assert main(["history", *files, "-o", str(tmp_path / "history.html")]) == 0
    (move,) = (line for line in capsys.readouterr().out.splitlines() if line.startswith("worse"))
    assert all(fact in move for fact in ("latency", "2222222222", LONG, GPU.runs[0].environment.torch))
    page = browser.new_page(viewport={"width": 320, "height": 640})
    page.goto((tmp_path / "history.html").as_uri())
    assert page.evaluate("[...document.images].map(image => image.naturalWidth > 0)") == [True] * 4
    assert (overflowing(page), page.locator("b").count()) == ([], 0)
    assert main(["history", files[0], files[0], "-o", str(tmp_path / "no.html")]) == 4
    assert main(["history", *files, "-o", files[0]]) == 4


def test_a_diff_lists_the_environment_once_and_as_no_regression():
    results = variant("one"), variant("two")
    old, new = report_of(*results, libraries={"timm": "1"}), report_of(*results, driver="9", libraries={"timm": "2"})
    listed = [(each.kind, each.regression, each.text.split(": ")[1]) for each in baseline.diff(old, new)]
    assert listed == [("environment", False, "driver"), ("environment", False, "timm")]
    assert baseline.diff(report_of(*results, libraries=None), old) == []


@pytest.mark.parametrize(("eager_slower", "named"), [(1, 0), (3, 1)])
def test_history_names_eagers_latency_where_it_moved_too(eager_slower, named):
    before, after = report_of(variant("one")), report_of(variant("one", slower=3))
    after.runs[0].id += "2"
    after.results[0].latency.eager.median_s *= eager_slower
    (move,) = tracks_of([before, after], "given")[0].moves
    assert (move.figure, len(move.differences)) == ("latency", named)
