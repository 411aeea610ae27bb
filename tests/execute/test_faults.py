"""Builds that raise, abort or hang, faults of our own, and runs that are interrupted."""

import os
import signal
import subprocess
import sys
import threading
import time
from types import SimpleNamespace

import psutil
import pytest
from projects import UNTIMED, command, qualify, write

from torchqual._util.files import write_pickle
from torchqual._util.processes import run_module
from torchqual.execute import executors
from torchqual.execute.job import Folders, Job, Location
from torchqual.findings import Phase
from torchqual.report.serialise import read_report
from torchqual.trial.stages import Blame, Stage

HANGING = """
import os, subprocess, time

def hanging(model=None, example=None):
    daemon = subprocess.Popen(["sleep", "600"], start_new_session=True)
    with open("pids.tmp", "w") as file:
        print(os.getpid(), daemon.pid, file=file)
    os.rename("pids.tmp", "pids")
    time.sleep(600)
"""


def survivors(folder):
    pids = map(int, (folder / "pids").read_text().split())
    return psutil.wait_procs([psutil.Process(pid) for pid in pids if psutil.pid_exists(pid)], timeout=10)[1]


def test_an_idle_pool_does_not_keep_a_finished_build_waiting(tmp_path):
    write(
        tmp_path,
        """
        import multiprocessing
        from concurrent.futures import ProcessPoolExecutor

        pools = []

        def with_a_pool(model, example):
            pools.append(ProcessPoolExecutor(1, multiprocessing.get_context("spawn")))
            pools[0].submit(abs, 1).result()
            return traced(model, example)

        class Pooled(Net):
            variants = {"pooled": with_a_pool}
        """,
    )
    assert qualify(tmp_path, *UNTIMED, "--qualify-timeout=90", children=True).verdicts == {"pooled": "qualified"}


def test_a_crash_costs_only_its_own_variant_and_check(tmp_path):
    write(
        tmp_path,
        """
        from torchqual import Sweep

        def aborting_in_the_sweep(graph, inputs):
            return lambda *args: [os.abort() if len(each) == 1 else each for each in graph(*args)]

        def noting_priority(model, example):
            from torch._inductor.compile_worker.subproc_pool import SubprocPool

            with open("priorities", "w") as file:
                print(os.nice(0), os.getpriority(os.PRIO_PROCESS, SubprocPool(1).process.pid), file=file)
            print("the last words")
            os.abort()

        class Faults(Net):
            variants = {"aborting": noting_priority, "late": inductor(backend=aborting_in_the_sweep)}
            sweep = Sweep(sizes={"rows": [1]}, axes={0: {0: "rows"}})
        """,
    )
    ran = qualify(tmp_path, *UNTIMED, children=True)
    assert (ran.status, ran.verdicts) == (1, {"aborting": "failed", "late": "failed"})
    assert (ran.kinds("aborting"), ran.kinds("late")) == ({"compiled_code_ran": {"crash"}}, {"sweep": {"crash"}})
    assert [ran.check(variant, "error").status for variant in ("aborting", "late")] == ["not run", "held"]
    assert "the last words" in ran.check("aborting", "compiled_code_ran").log
    assert (tmp_path / "priorities").read_text() == f"{os.nice(0)} {min(19, os.nice(0) + 10)}\n"


def test_a_full_disk_is_not_blamed_on_the_variant(tmp_path):
    write(
        tmp_path,
        """
        import subprocess
        from pathlib import Path

        def fill(*_):
            with open("/dev/full", "wb", buffering=0) as file:
                file.write(b"0")

        def compiler_on_a_full_disk(graph, inputs):
            said = subprocess.run(["cp", __file__, "/dev/full"], capture_output=True, text=True, env={}).stderr
            raise RuntimeError(f"compile error\\n\\n{said}")

        def leaving_no_room_for_the_result(model, example):
            Path.write_bytes = fill
            return traced(model, example)

        class Full(Net):
            variants = {
                "build": fill,
                "call": inductor(backend=compiler_on_a_full_disk),
                "result": leaving_no_room_for_the_result,
                "other": lambda model, example: open("/dev/full/nothing"),
            }
        """,
    )
    ran = qualify(tmp_path, *UNTIMED, children=True)
    assert ran.verdicts == {**dict.fromkeys(("build", "call", "result"), "incomplete"), "other": "failed"}
    assert ran.status == 1


@pytest.mark.parametrize(
    ("blame", "status"),
    [
        (Blame.VARIANT, "failed"),
        (Blame.VARIANT_IF_FATAL, "failed"),
        (Blame.TORCHQUAL, "incomplete"),
        (Blame.NOBODY, None),
    ],
)
def test_a_child_that_runs_out_of_time_is_blamed_by_its_stage(tmp_path, blame, status):
    job = Job(Phase.BUILD, Location([], []), "v", frozenset(), "cpu", {}, b"", {}, Folders(*[tmp_path] * 3), tmp_path)
    write_pickle(job.file("stage"), Stage("at work", blame))
    result = executors.ChildExecutor(timeout=0.01).run(job, SimpleNamespace(cancel=threading.Event()))
    assert (result.breakdown and (result.breakdown.kind, result.breakdown.status)) == (status and ("timeout", status))


def test_a_timeout_leaves_no_descendant(tmp_path):
    (tmp_path / "stuck.py").write_text(HANGING + "hanging()")
    starting = {"paused": lambda: not (tmp_path / "pids").exists(), "environment": {"PYTHONPATH": str(tmp_path)}}
    assert run_module("stuck", tmp_path, tmp_path / "log", timeout=0.01, cwd=tmp_path, **starting).timed_out
    assert not survivors(tmp_path)


TERMINATED_AT_EACH_LINE = """
import os, signal, sys
from torchqual._util.processes.supervisor import supervise

def start():
    child = os.posix_spawnp("sleep", ["sleep", "600"], os.environ)
    sys.settrace(trace)
    sys._getframe(1).f_trace = trace
    return child

def trace(frame, event, argument):
    global left
    if (left := left - 1) < 0:
        sys.settrace(None)
        signal.raise_signal(signal.SIGTERM)
    return trace

for left in range(30):
    print(supervise(start, lambda: False))
"""


def test_a_supervisor_ends_wherever_the_signal_finds_it():
    done = subprocess.run([sys.executable, "-c", TERMINATED_AT_EACH_LINE], capture_output=True, text=True, timeout=60)
    assert done.stdout.split() == [str(128 + signal.SIGKILL)] * 30


OURS = """
import torchqual.execute.phases as phases
import torchqual.judge.values as values

def sabotaged(module, name):
    "As a bug of ours would, in this variant's phase alone."
    def build(model, example):
        original = getattr(module, name)
        def broken(*args):
            setattr(module, name, original)
            raise KeyError("ours")
        setattr(module, name, broken)
        return off_by(name == "leave_reproduction")(model, example)
    return build

def raising(model, example):
    raise MemoryError("no room")

def unsupported(model, example):
    from torchqual import UnsupportedTorchError
    raise UnsupportedTorchError("this torch lacks a name")

class Blamed(Net):
    variants = {
        "judge": sabotaged(values, "_blank_outputs"),
        "figures": sabotaged(phases, "figures_of"),
        "known": Variant(sabotaged(values, "_blank_outputs"), known_failure="upstream"),
        "extra": sabotaged(phases, "leave_reproduction"),
        "unsupported": unsupported,
        "raising": raising,
    }
"""


def test_an_exception_of_ours_is_incomplete_and_no_known_failure_excuses_it(tmp_path):
    write(tmp_path, OURS)
    ran = qualify(tmp_path, *UNTIMED)
    found = {name: (verdict, ran.findings(name)[0].kind) for name, verdict in ran.verdicts.items()}
    ours = dict.fromkeys(("judge", "figures", "known", "unsupported"), ("incomplete", "torchqual"))
    assert found == ours | {"extra": ("failed", "values"), "raising": ("failed", "error")}
    assert "held" not in {check.status for name in ours for check in ran.result(name).checks}


@pytest.mark.parametrize(
    ("sent", "cli"),
    [(signal.SIGINT, False), (signal.SIGKILL, False), (signal.SIGTERM, True)],
    ids=["ctrl-c", "kill", "check"],
)
def test_an_interrupted_run_leaves_an_incomplete_report_and_no_process(tmp_path, sent, cli):
    # Any child will do, so it hangs as it starts.
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text(
        HANGING + "import sys\nif 'faulthandler' in sys._xoptions: hanging()"
    )
    write(tmp_path, "class Stuck(Net): variants = {'v': traced}")
    latest = tmp_path / "reports/latest"
    latest.mkdir(parents=True)
    (latest / "qualification.html").write_text("Qualified: may ship")
    check = [sys.executable, "-m", "torchqual", "check", "torch.nn:ReLU", "--input", "2", "--qualify-device=cpu"]
    path = os.pathsep.join([str(tmp_path / "site"), os.environ.get("PYTHONPATH", "")])
    with subprocess.Popen(
        check if cli else command(*UNTIMED),
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": path, "TMPDIR": str(tmp_path / "site")},
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        while not (tmp_path / "pids").exists() and process.poll() is None:
            time.sleep(0.05)
        modes = [folder.stat().st_mode & 0o777 for folder in (tmp_path / "site").glob("torchqual-*")]
        process.send_signal(sent)
        assert process.wait(60) != 0
    assert set(modes) == {0o700}
    assert read_report(latest).verdict == "incomplete"
    assert "may ship" not in (latest / "qualification.html").read_text()
    assert not survivors(tmp_path)
    deadline = time.monotonic() + 30
    while (left := list((tmp_path / "site").glob("torchqual-*"))) and time.monotonic() < deadline:
        time.sleep(0.1)
    assert not left


def test_a_child_competes_for_cores_in_its_parents_session_but_has_no_terminal(tmp_path):
    (tmp_path / "prompting.py").write_text("import os; print(os.getsid(0), os.getpgid(0)); open('/dev/tty').read()")
    parent = """if True:
        import os, pathlib
        from torchqual._util.processes import run_module

        os.login_tty(os.openpty()[1])
        open("/dev/tty").close()
        assert not run_module("prompting", pathlib.Path(), pathlib.Path("log"), timeout=30).timed_out
    """
    with subprocess.Popen([sys.executable, "-c", parent], cwd=tmp_path) as process:
        assert process.wait(60) == 0
    log = (tmp_path / "log").read_text()
    session, group = map(int, log.split()[:2])
    assert session == process.pid != group
    assert "No such device or address: '/dev/tty'" in log
