"""The sample workflow, which users copy, gives nothing away and does gate."""

import re
from pathlib import Path, PurePosixPath

import yaml

ROOT = Path(__file__).parents[2]
JOBS = yaml.safe_load((ROOT / ".github/workflows/qualify.yml").read_text())["jobs"]
ACTIONS = [step for job in JOBS.values() for step in job["steps"] if "uses" in step]
FIRST_ON_NODE_24 = {"actions/checkout": 5, "actions/setup-python": 6, "actions/upload-artifact": 6}


def test_every_action_runs_on_node_24_and_none_uploads_a_cache():
    used = [step["uses"].split("@v") for step in ACTIONS]
    assert {name for name, _ in used} == FIRST_ON_NODE_24.keys()
    assert all(int(version) >= FIRST_ON_NODE_24[name] for name, version in used)


def test_only_the_report_is_uploaded():
    uploads = [step["with"]["path"].split() for step in ACTIONS if "upload-artifact" in step["uses"]]
    names = [{PurePosixPath(path).name for path in paths} for paths in uploads]
    assert names == [{"qualification.html", "qualification.json"}] * 2


def test_the_gpu_job_keeps_its_cache_on_the_runner_and_passes_a_committed_baseline():
    (script,) = [step["run"] for step in JOBS["gpu"]["steps"] if "run" in step]
    assert re.search(r'(?s)cache="\$HOME/.*--qualify-cache="\$cache"', script)
    baseline = Path(re.search(r"--qualify-baseline=(\S+)", script)[1])
    assert (ROOT / baseline).is_file()
    assert baseline.parent != Path("reports/latest")
