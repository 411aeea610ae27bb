"""pytest-xdist and shards give the verdicts of a serial run."""

import pytest
from projects import UNTIMED, Ran, qualify, write

from torchqual.cli import main
from torchqual.report.serialise import read_report
from torchqual.report.verdict import merge

EXPECTED = {"good": "qualified", "wrong": "failed", "elsewhere": "skipped"}


@pytest.fixture
def project(tmp_path):
    write(
        tmp_path,
        """
        class Shared(Net):
            variants = {
                "good": logged("good", traced),
                "wrong": logged("wrong", off_by(1e-3)),
                "elsewhere": Variant(traced, needs=Hardware("cuda")),
            }
        """,
    )
    return tmp_path


def builds(project):
    return sorted((project / "builds.log").read_text().split())


def test_a_serial_run_builds_each_variant_once(project):
    assert qualify(project, *UNTIMED).verdicts == EXPECTED
    assert builds(project) == ["good", "wrong"]


def test_so_do_two_workers(project):
    ran = qualify(project, "-n", "2", "-k", "not start", children=True)
    assert (ran.status, ran.verdicts) == (1, EXPECTED)
    assert builds(project) == ["good", "wrong"]
    assert {ran.check("good", f"{side}_latency").status for side in ("eager", "compiled")} == {"not measured"}
    assert ran.kinds("wrong") == {"error": {"values"}}


def test_so_do_two_shards_and_a_missing_one_is_incomplete(project):
    shards = [qualify(project, *UNTIMED, f"--qualify-shard={index}/2", report=f"shard{index}") for index in (1, 2)]
    assert builds(project) == ["good", "wrong"]
    status = main(["report", *(str(shard.folder) for shard in shards), "-o", str(project / "both")])
    assert (status, Ran(status, "", project / "both").verdicts) == (1, EXPECTED)

    (green,) = [shard for shard in shards if shard.status == 0]
    assert main(["report", str(green.folder), "-o", str(project / "one")]) == 1
    alone = read_report(project / "one")
    assert alone.verdict == "incomplete"
    assert "on cpu is missing" in alone.reasons[0]

    reports = [shard.report for shard in shards]
    assert merge(reports).reasons == []
    reports[0].runs[0].options["checkpoint"] = "another"
    assert len(merge(reports).reasons) == 2
