"""The views of one run: the page in a real browser, the job summary, annotations and JUnit."""

import copy
import json
import lzma
from xml.etree import ElementTree

import pytest
from jsonschema import validate
from markdown_it import MarkdownIt
from msgspec.structs import replace
from projects import qualify, write

from torchqual.findings import Status
from torchqual.report.answers.cures import cure_of
from torchqual.report.html import render
from torchqual.report.model import Verdict
from torchqual.report.serialise import read_report, schema, to_json
from torchqual.report.text import headline

MARKUP = """<img src=x onerror="alert('x')">|**b** `c` [l](u) &amp; ]]>%0A\n::error::x"""
SUITE = f"""
MARKUP = {MARKUP!r}

def patched(model, example):
    compiled, patch = traced(model, example), torch.zeros(40, 60)
    patch[8:12, 44:48] = 0.5
    return lambda x: compiled(x) + patch

class Pictures(Net):
    def model(self, device):
        return nn.Conv2d(3, 3, 3, padding=1)

    def inputs(self, device):
        return [torch.rand(2, 3, 40, 60)]

class Timed(Net):
    variants = {{"timed": traced}}

class Marked(Pictures):
    variants = {{MARKUP: patched}}

globals()["<b>Model</b>"] = globals().pop("Marked")
"""


@pytest.fixture(scope="module")
def ran(tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    write(folder, SUITE)
    github = {"GITHUB_ACTIONS": "true", "GITHUB_STEP_SUMMARY": str(folder / "summary.md")}
    untimed = "Timed or not start and not latency"
    return qualify(folder, "-k", untimed, "--junitxml=junit.xml", env=github)


@pytest.fixture
def page(browser, ran):
    page, requested = browser.new_page(viewport={"width": 1280, "height": 720}, offline=True), []
    page.on("request", lambda request: requested.append(request.url))
    page.goto((ran.folder / "qualification.html").as_uri())
    yield page
    page.close()
    assert len([url for url in requested if not url.startswith("data:")]) == 1


def test_the_first_screen_says_whether_to_ship_with_failures_first(page):
    assert page.inner_text("h1") == "✗ Failed: do not ship"
    assert "CPU only" in page.inner_text("header")
    table = page.locator("section[aria-label=Summary]")
    assert [word.split()[-1] for word in table.locator(".status").all_inner_texts()] == ["failed", "qualified"]
    assert table.bounding_box()["y"] + table.bounding_box()["height"] < 720


def test_every_picture_loads_and_the_worst_place_is_marked(page):
    assert page.locator("img").count() >= 9
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0 && image.alt)")
    frame, mark = (page.locator(name).first.bounding_box() for name in (".frame img", ".mark"))
    assert 44 / 60 < (mark["x"] + mark["width"] / 2 - frame["x"]) / frame["width"] < 48 / 60
    assert 8 / 40 < (mark["y"] + mark["height"] / 2 - frame["y"]) / frame["height"] < 12 / 40


def test_the_keyboard_reaches_and_folds_a_result(page):
    while page.evaluate("document.activeElement.tagName") != "A":
        page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    page.wait_for_url("**#result-1", timeout=10_000)
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    assert not page.locator("#result-1 h3").first.is_visible()


def test_a_result_folded_right_after_following_its_link_stays_folded(page):
    assert not page.evaluate("""() => new Promise((answer) => {
        const card = document.getElementById("result-1");
        addEventListener("hashchange", () => answer(card.open));
        document.querySelector("a[href='#result-1']").click();
        card.querySelector("summary").click();
    })""")


def test_dark_is_dark_and_print_is_light(page):
    def brightness():
        return int(page.evaluate("getComputedStyle(document.body).backgroundColor")[4:].split(",")[0])

    assert brightness() > 200
    page.emulate_media(color_scheme="dark")
    assert brightness() < 50
    page.emulate_media(media="print")
    assert brightness() == 255


def test_a_phone_needs_no_sideways_scrolling(page):
    page.set_viewport_size({"width": 360, "height": 740})
    assert page.evaluate("document.documentElement.scrollWidth") <= 360


def test_names_stay_text_in_the_page(page):
    assert page.locator("#result-1 h2").text_content() == f"<b>Model</b> · {MARKUP}"
    assert page.locator("b, img[onerror]").count() == 0


def test_names_stay_text_in_the_job_summary(ran):
    tokens = MarkdownIt().enable("table").parse((ran.folder.parent / "summary.md").read_text())
    inline = [child for token in tokens for child in token.children or ()]
    assert {child.type for child in inline} == {"text"}
    assert {"<b>Model</b>", MARKUP.replace("\n", "\\n")} <= {child.content for child in inline}
    assert [token.type for token in tokens].count("td_open") == 2 * 7


def test_a_name_cannot_issue_a_workflow_command(ran):
    annotation, caveats = [line for line in ran.output.splitlines() if line.lstrip().startswith("::")]
    assert caveats.startswith("::warning file=test_model.py,title=Timed[timed]")
    assert annotation.startswith("::error file=test_model.py,title=<b>Model</b>[<img")
    assert annotation.count("::") == 2


def test_junit_carries_names_as_text_and_the_verdicts_and_figures(ran):
    cases = ElementTree.parse(ran.folder.parent / "junit.xml").iter("testcase")
    properties = [{each.get("name"): each.get("value") for each in case.iter("property")} for case in cases]
    verdicts = {each["torchqual.variant"]: each for each in properties if "torchqual.verdict" in each}
    assert (verdicts[MARKUP]["torchqual.model"], verdicts[MARKUP]["torchqual.verdict"]) == ("<b>Model</b>", "failed")
    assert float(verdicts["timed"]["torchqual.speedup"]) == ran.result("timed").latency.speedup


def test_a_weaker_pass_says_so_in_every_view(ran, page):
    result = ran.result("timed")
    words = [caveat.kind for caveat in result.caveats]
    assert words == ["state_dict_changed", "other_backend"]
    junit = ElementTree.parse(ran.folder.parent / "junit.xml").iter("property")
    summary = MarkdownIt().render((ran.folder.parent / "summary.md").read_text())
    for view in (ran.output, page.inner_text("#result-2"), summary, " ".join(each.get("value") for each in junit)):
        assert all(word in view for word in words)
        assert all(cure_of(word).replace("`", "") in view.replace("`", "") for word in words)
    report = replace(ran.report, verdict=Verdict.QUALIFIED, results=[result])
    assert all(word in render(report).partition("</header>")[0] for word in words)
    headlines = [headline(report), headline(replace(report, results=[replace(result, caveats=[])]))]
    result.checks[3].status = Status.DESELECTED
    assert ["may ship" in each for each in (*headlines, headline(report))] == [False, True, False]


def test_the_json_keeps_to_the_released_schema_and_to_todays(ran, pytestconfig):
    written = json.loads((ran.folder / "qualification.json").read_text())
    assert (pytestconfig.rootpath / "qualification/torchqual/report/schema.json").read_text() == schema()
    validate(written, json.loads(schema()))
    validate(written, json.loads((pytestconfig.rootpath / "tests/stored/format-1.schema.json").read_text()))
    without = replace(ran.report, results=[replace(ran.result("timed"), caveats=[])])
    assert json.loads(to_json(without))["results"][0]["caveats"] == []


def test_pictures_give_way_to_the_size_limit(ran):
    report = copy.deepcopy(ran.report)
    result = ran.result(MARKUP)
    result.picture.image.eager += "A" * 400_000
    report.results = [replace(result) for _ in range(16)]
    page = render(report)
    assert 4e6 < len(page.encode()) <= 5e6
    assert "Pictures are left out" in page


def test_the_committed_gpu_run_opens_whole(pytestconfig):
    report = read_report(pytestconfig.rootpath / "reports/gpu")
    assert (report.verdict, report.device) == ("qualified", "cuda")
    for system in ("Matting", "VAE", "Transformer", "Regions", "Decision", "Generation"):
        assert any(system in result.model and result.latency for result in report.results)


def facts(data):
    """Without the fields that say nothing, which may be left out."""
    if isinstance(data, dict):
        return {key: facts(value) for key, value in data.items() if value not in (None, "", [])}
    return list(map(facts, data)) if isinstance(data, list) else data


def test_a_stored_report_of_format_1_opens_whole(pytestconfig, tmp_path):
    stored = lzma.decompress((pytestconfig.rootpath / "tests/stored/format-1.json.xz").read_bytes())
    (tmp_path / "qualification.json").write_bytes(stored)
    report = read_report(tmp_path)
    assert facts(json.loads(to_json(report))) == facts(json.loads(stored))
    page = render(report)
    assert len(report.results) == 12
    assert all(result.model in page for result in report.results)
