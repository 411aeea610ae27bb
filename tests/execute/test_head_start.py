"""Builds that are forked, or that begin before their reference is whole."""

import threading
from pathlib import Path

import pytest
import torch
from projects import UNTIMED, qualify, write
from test_schedule import PATIENCE_S, Fake, schedule, tasks_of  # noqa: F401
from trials import traced

from torchqual._util.processes import run_module
from torchqual._util.processes.forking import ForkServer
from torchqual.findings import Phase
from torchqual.record.reference import Reference


def test_the_first_build_is_forked_and_runs_beside_golden(tmp_path):
    write(
        tmp_path,
        """
        from pathlib import Path

        def noting(model, example):
            Path("built").write_text(Path("/proc/self/cmdline").read_text())
            return off_by(0.01)(model, example)

        class Slow(Net):
            variants = {"first": noting, "second": traced}

            def golden(self, device):
                if not Path("waited").exists():
                    while not Path("built").exists():
                        time.sleep(0.05)
                    Path("waited").touch()
                return self.model(device)
        """,
    )
    ran = qualify(tmp_path, *UNTIMED, children=True)
    assert ran.verdicts == {"first": "failed", "second": "qualified"}
    assert ran.kinds("first") == {"error": {"values"}}
    assert "no_golden" not in ran.caveats("first")
    assert "forking" in (tmp_path / "built").read_text()


@pytest.mark.parametrize("lossy", [False, True], ids=["exact", "lossy"])
def test_it_compiles_once_eager_has_made_a_call_and_is_still_judged_at_each_step(tmp_path, lossy):
    write(
        tmp_path,
        f"""
        from pathlib import Path
        from torchqual import cast

        def noting(model, example):
            Path("built").touch()
            compiled = traced(model, example)
            return lambda x: 2 * compiled(x)

        class Slow(Net):
            variants = {{"doubled": cast(torch.bfloat16, noting) if {lossy} else noting}}

            def run(self, model, x):
                if not Path("prepared").exists():
                    Path("preparing").mkdir()  # which only one process can do
                    time.sleep(1)
                    Path("prepared").touch()
                elif "forking" not in Path("/proc/self/cmdline").read_text():
                    while not Path("built").exists():
                        time.sleep(0.05)
                return model(x).argmax(-1)
        """,
    )
    ran = qualify(tmp_path, *UNTIMED, children=True)
    assert ran.verdicts == {"doubled": "failed"}
    assert ran.kinds("doubled") == {"error": {"values"}}
    assert "lossy_unchanged" not in ran.caveats("doubled")


@pytest.mark.parametrize(("error", "builds"), [(torch.OutOfMemoryError("no room"), 2), (KeyError("no file"), 1)])
def test_a_build_that_began_ahead_is_called_off(tasks_of, error, builds):  # noqa: F811
    begun, cancelled = threading.Event(), []

    class Ahead(Fake):
        def run(self, job, work):
            if work.ahead:
                begun.set()
                cancelled.append(work.cancel.wait(PATIENCE_S))
            return super().run(job, work)

    def golden(self, device):
        assert begun.wait(PATIENCE_S)
        if not cancelled:
            raise error
        return self.model(device)

    (task,) = tasks_of({"v": traced}, golden=golden)
    result = schedule(fake := Ahead(), [task], jobs=2)["v"]
    assert builds == 1 or any("no room" in note for note in Reference.load(task.reference).notes)
    assert (cancelled, fake.ran("v")) == ([True], [Phase.BUILD] * builds)
    assert (result.breakdown and result.breakdown.kind) == (None if builds == 2 else "eager")


@pytest.mark.parametrize(
    ("preload", "forked"), [("return True", True), ("return False", False), ("raise ImportError", False)]
)
def test_a_child_is_the_same_whether_its_server_may_fork_or_not(tmp_path, monkeypatch, preload, forked):
    (tmp_path / "early.py").write_text(f"def preload(): {preload}")
    (tmp_path / "child.py").write_text(
        "import os, sys\n"
        "print('early' in sys.modules, os.environ['WORD'], os.getcwd(), sys.argv[1])\n"
        "os.abort() if sys.argv[1] == 'crash' else sys.exit(3)"
    )
    monkeypatch.syspath_prepend(tmp_path)
    server, log = ForkServer("early", {"WORD": "the server's"}), tmp_path / "log"
    options = {"timeout": PATIENCE_S, "environment": {"WORD": "own"}, "cwd": str(tmp_path), "start": server.start}
    faults = [str(run_module("child", Path(argument), log, **options)) for argument in ("exit", "crash")]
    server.close()
    faults.append(str(run_module("child", Path("exit"), log, **options)))
    assert faults == ["exited with status 3", "was killed by SIGABRT", "exited with status 3"]
    assert log.read_text().splitlines()[0] == f"{forked} own {tmp_path} exit"
