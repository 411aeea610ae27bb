"""Why a variant is not faster, from real compiles."""

import gzip
import json
import linecache

import pytest
import torch
from kernel_toys import figures, scaled, spoilt, transformer
from projects import UNTIMED, qualify, write
from trials import trial

from torchqual import inductor
from torchqual._compat.slowdowns import watch_cuda_graph_refusals
from torchqual.cli import main
from torchqual.report.measured import TRACES
from torchqual.trial.kernels import inspector

pytestmark = pytest.mark.internals
SUITE = """
from torchqual.trial import timing
timing.MOST_ROUNDS = 7

class Branching(nn.Module):
    def forward(self, x, mode):
        x = x @ x
        print(end="")  # prints
        if x[0, 0] > 1e9:  # branches
            return x
        return x @ x if mode == "hf_aaaaaaaaaaaaaaaaaaaaaaaa" else x  # compares

class Slow(Qualification):
    variants = {"slow": inductor(mode="reduce-overhead")}

    def model(self, device):
        return Branching()

    def inputs(self, device):
        return [(torch.randn(4, 4), mode) for mode in ("hf_aaaaaaaaaaaaaaaaaaaaaaaa", "b")]

class Whole(Net):
    variants = {"whole": inductor()}
"""


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    write(folder, SUITE)
    first = qualify(
        folder,
        "--qualify-cache=cache",
        "--qualify-profile",
        "-k",
        "not restart and (whole or not start and not latency)",
        report="first",
    )
    return first, qualify(folder, "--qualify-cache=cache", "--qualify-profile", *UNTIMED, "-k", "slow", report="cached")


def marks(slowdowns):
    """The comments on the lines that they name."""
    return [linecache.getline(each.file, each.line).partition("# ")[2].strip() for each in slowdowns]


def test_each_break_and_recompile_has_its_reason_and_the_users_line(runs):
    found = runs[0].result("slow").slowdowns
    assert (marks(found.graph_breaks), marks(found.recompiles)) == (["prints", "branches"], ["compares"])
    assert "print" in found.graph_breaks[0].reason
    assert found.recompiles[0].reason == "mode == '[hidden]'"
    assert len(found.cuda_graphs) == 1
    for view in (runs[0].output, (runs[0].folder / "qualification.html").read_text()):
        assert f"test_model.py:{found.graph_breaks[0].line}" in view


def test_a_whole_graph_has_none(runs):
    found = runs[0].result("whole").slowdowns
    assert (found.graph_breaks, found.recompiles, found.cuda_graphs) == ([], [], [])


def test_they_survive_a_cache_hit(runs):
    first, cached = (ran.result("slow") for ran in runs)
    assert first.build.graph_miss > cached.build.graph_miss == 0
    assert cached.build.graph_hit > 0
    assert cached.slowdowns == first.slowdowns


def test_a_refusal_that_torch_only_logs_is_heard_with_its_line():
    from torch._inductor.cudagraph_utils import format_default_skip_message, log_cudagraph_skip_and_bump_counter

    heard, stack = [], f'File "/app/net.py", line 7, in forward\n    x.add_(1)\n  File "{torch.__file__}", line 1, in f'
    with watch_cuda_graph_refusals(heard.append):
        log_cudagraph_skip_and_bump_counter(format_default_skip_message(f"mutated inputs. Found from : \n {stack}"))
    assert [event[:3] for event in heard] == [("mutated inputs", "/app/net.py", 7)]


def test_a_profile_names_each_sides_kernels_and_keeps_its_trace(runs, tmp_path):
    profile = runs[0].result("whole").profile
    assert main(["report", str(runs[0].folder), "-o", str(tmp_path)]) == 0
    for side, own, other in ((profile.eager, "aten::gelu", "cpp_fused"), (profile.compiled, "cpp_fused", "aten::gelu")):
        launches = {
            name: [each.launches for each in side.kernels if each.name.startswith(name)] for name in (own, other)
        }
        assert launches == {own: [1], other: []}
        events = json.loads(gzip.decompress((tmp_path / TRACES / side.trace).read_bytes()))["traceEvents"]
        assert any(event["ph"] == "X" and event["name"].startswith(own) for event in events)
    assert main(["report", str(runs[1].folder), "-o", str(tmp_path)]) == 0
    assert not (tmp_path / TRACES).exists()


def test_without_timing_a_note_says_that_there_is_no_profile(runs):
    result = runs[1].result("slow")
    assert result.profile is None
    assert any("--qualify-profile" in note for note in result.notes)


def test_the_error_by_kernel_peaks_at_a_planted_fault(monkeypatch):
    assert max(each.used for each in figures(trial(transformer(), inductor())).depth) <= 1
    wrong = trial(transformer(), spoilt(scaled()))
    depth = figures(wrong).depth
    (peak,) = (each for each in depth if each.used > 1)
    assert (peak.module, peak.used) == ("blocks.1.down", figures(wrong).wrong[0].limit.used)
    assert [each.position for each in depth] == sorted({each.position for each in depth})
    monkeypatch.setattr(inspector, "MOST_DRAWN", 3)
    assert (len(figures(wrong).depth), peak in figures(wrong).depth) == (3, True)
