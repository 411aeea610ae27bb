"""Builds that raise, abort or hang, and runs that are interrupted."""

import signal
import subprocess
import time

import psutil
import pytest
from projects import UNTIMED, command, qualify, write

from torchqual.report.serialise import read_report

HANGING = """
import subprocess

def hanging(model, example):
    daemon = subprocess.Popen(["sleep", "600"], start_new_session=True)
    with open("pids.tmp", "w") as file:
        print(os.getpid(), daemon.pid, file=file)
    os.rename("pids.tmp", "pids")
    time.sleep(600)
"""


def survivors(folder):
    processes = [
        psutil.Process(int(pid)) for pid in (folder / "pids").read_text().split() if psutil.pid_exists(int(pid))
    ]
    return psutil.wait_procs(processes, timeout=10)[1]


def test_each_broken_build_fails_alone(tmp_path):
    write(
        tmp_path,
        HANGING
        + """
def raising(model, example):
    print("the last words")
    raise MemoryError("no room")

class Faults(Net):
    variants = {"hanging": hanging, "raising": raising, "aborting": lambda model, example: os.abort(), "good": traced}
""",
    )
    ran = qualify(tmp_path, *UNTIMED, "--qualify-timeout=45")
    assert ran.status == 1
    assert ran.verdicts == {"hanging": "failed", "raising": "failed", "aborting": "failed", "good": "qualified"}
    assert "timed out after 45 s, while compiling" in ran.result("hanging")["reason"]
    assert "SIGABRT" in ran.result("aborting")["reason"]
    assert "MemoryError: no room" in ran.result("raising")["reason"]
    assert "the last words" in ran.check("raising", "compiled_code_ran")["log"]
    assert not survivors(tmp_path)


@pytest.mark.parametrize("sent", [signal.SIGINT, signal.SIGKILL], ids=["ctrl-c", "kill"])
def test_an_interrupted_run_leaves_a_whole_incomplete_report(tmp_path, sent):
    write(tmp_path, HANGING + "class Stuck(Net): variants = {'hanging': hanging}")
    latest = tmp_path / "reports/latest"
    latest.mkdir(parents=True)
    (latest / "qualification.html").write_text("Qualified: may ship")
    with subprocess.Popen(
        command(*UNTIMED), cwd=tmp_path, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    ) as process:
        while not (tmp_path / "pids").exists() and process.poll() is None:
            time.sleep(0.1)
        process.send_signal(sent)
        assert process.wait(60) != 0
    assert read_report(latest)["verdict"] == "incomplete"
    assert "Incomplete: not proved" in (latest / "qualification.html").read_text()
    assert not survivors(tmp_path)
