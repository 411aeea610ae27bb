"""Children side by side: shared memory, and quiet for timing."""

import os
import subprocess
import sys
import threading
import time

import pytest
from projects import UNTIMED, qualify, write
from torchqual.execute.lineup import Lineup


def test_work_shares_the_device_only_as_far_as_its_memory_goes():
    held, both = [], threading.Barrier(2, timeout=30)

    def work(seat):
        held.append(sum(each.need for each in lineup.seats))
        if seat.need == 4:
            both.wait()

    with Lineup(8, 10, lambda *_: None) as lineup:
        for need in (4, 4, 7, 25):
            lineup.submit(work, need)
        lineup.drain()
    assert lineup.most == 2
    assert set(held) <= {4, 8, 7, 25}


def test_timing_waits_until_every_neighbour_is_still():
    working, overlaps = set(), []

    def work(seat):
        working.add(seat)
        time.sleep(0.01 * seat.need)
        working.remove(seat)
        while not seat.quiet():
            time.sleep(0.001)
        working.add(seat)
        time.sleep(0.02)
        overlaps.append(len(working) - 1)
        working.remove(seat)

    with Lineup(3, 100, lambda *_: None) as lineup:
        for need in (1, 9, 5, 2, 7):
            lineup.submit(work, need)
        lineup.drain()
    assert overlaps == [0] * 5


@pytest.mark.parametrize(
    "error",
    ["torch.OutOfMemoryError('no room')", "RuntimeError('CUDA error: CUBLAS_STATUS_ALLOC_FAILED')"],
    ids=["torch", "cublas"],
)
def test_memory_that_a_neighbour_took_fails_nobody(tmp_path, error):
    write(
        tmp_path,
        """
        def no_room_while_hogged():
            if os.path.exists("hogged"):
                open(f"refused-{os.getpid()}", "w").close()
                raise NO_ROOM

        def wait_for(condition):
            while not condition():
                time.sleep(0.1)

        def hog(model, example):
            open("hogged", "w").close()
            open("seen", "w").close()
            wait_for(lambda: sum(name.startswith("refused") for name in os.listdir()) == 2)
            os.remove("hogged")
            return traced(model, example)

        def crowded(model, example):
            wait_for(lambda: os.path.exists("seen"))
            no_room_while_hogged()
            return traced(model, example)

        def greedy(model, example):
            raise torch.OutOfMemoryError("never enough")

        class First(Net):
            variants = {"hog": hog, "crowded": crowded, "greedy": greedy}

        class Second(Net):
            variants = {"late": traced}

            def model(self, device):
                wait_for(lambda: os.path.exists("seen"))
                no_room_while_hogged()
                return super().model(device)
        """.replace("NO_ROOM", error),
    )
    ran = qualify(tmp_path, *UNTIMED)
    assert ran.verdicts == {"hog": "qualified", "crowded": "qualified", "greedy": "failed", "late": "qualified"}
    assert "First[crowded] build: ran out of memory, and will run again alone" in ran.output
    assert "never enough" in ran.result("greedy")["reason"]


def test_references_recorded_ahead_in_a_child_give_the_same_verdicts(tmp_path):
    write(
        tmp_path,
        """
        class Waits(Net):
            variants = {"first": traced}

            def inputs(self, device):
                while not (os.path.exists("wrong") and os.path.exists("broken")):
                    time.sleep(0.1)
                return super().inputs(device)

        class Second(Net):
            variants = {"second": traced}

        class Ahead(Net):
            variants = {"wrong": off_by(1e-3)}

            def golden(self, device):
                with open("wrong", "a") as log:
                    print(sys.argv[-1], file=log)
                return super().golden(device)

        class Broken(Net):
            variants = {"broken": traced}

            def model(self, device):
                open("broken", "w").close()
                raise KeyError("no such checkpoint")
        """,
    )
    ran = qualify(tmp_path, *UNTIMED, "--qualify-jobs=8")
    assert ran.verdicts == {"first": "qualified", "second": "qualified", "wrong": "failed", "broken": "incomplete"}
    assert "no such checkpoint" in ran.result("broken")["reason"]
    recorders = [line for line in (tmp_path / "wrong").read_text().split() if not line.endswith("build.job")]
    assert [os.path.basename(line) for line in recorders] == ["reference.job"]


def test_a_retried_warm_start_is_a_first_one_again_and_wrong_declarations_stop_nobody(tmp_path):
    write(
        tmp_path,
        """
        def needs_a_warm_start(model, example):
            "It tunes in its first warm start only, and runs out of memory the first time that it does."
            from torch._inductor.runtime.benchmarking import benchmarker
            tuned = os.environ["TORCHINDUCTOR_CACHE_DIR"] + "/tuned"
            if sys.argv[-1].endswith("warm.job") and not os.path.exists(tuned):
                os.makedirs(tuned)
                benchmarker.benchmark_cpu(lambda: None, warmup=1, rep=1)
                if not os.path.exists("crowded"):
                    os.mkdir("crowded")
                    raise torch.OutOfMemoryError("no room")
            return traced(model, example)

        class Fine(Net):
            variants = {"retuning": needs_a_warm_start, "good": traced, "builtin": torch.relu}

        class Wrong(Net):
            variants = {"carried": traced}
            carried_caches = True
        """,
    )
    (tmp_path / "gate").mkdir()
    (tmp_path / "gate/inductor").touch()
    ran = qualify(tmp_path, "-k", "not latency", "--qualify-cache=gate")
    assert ran.verdicts == {"retuning": "failed", "good": "qualified", "builtin": "incomplete", "carried": "incomplete"}
    assert "re-tuned" in ran.result("retuning")["reason"]


def test_a_child_competes_for_cores_in_its_parents_session_but_has_no_terminal(tmp_path):
    (tmp_path / "prompting.py").write_text("import os; print(os.getsid(0), os.getpgid(0)); open('/dev/tty').read()")
    parent = """if True:
        import os, pathlib
        from torchqual._util.process import run_module

        os.login_tty(os.openpty()[1])
        open("/dev/tty").close()
        fault = run_module("prompting", pathlib.Path(), pathlib.Path("log"), timeout=30)
        pathlib.Path("fault").write_text(fault)
    """
    with subprocess.Popen([sys.executable, "-c", parent], cwd=tmp_path) as process:
        assert process.wait(60) == 0
    log = (tmp_path / "log").read_text()
    session, group = map(int, log.split()[:2])
    assert session == process.pid != group
    assert (tmp_path / "fault").read_text() == "exited with status 1"
    assert "No such device or address: '/dev/tty'" in log


def test_the_workers_of_a_shorter_build_yield_to_those_of_a_longer_one(tmp_path):
    write(
        tmp_path,
        """
        def noting(name, **settings):
            def build(model, example):
                from torch._inductor.compile_worker.subproc_pool import SubprocPool

                workers = os.getpriority(os.PRIO_PROCESS, SubprocPool(1).process.pid)
                with open(name, "w") as file:
                    print(os.nice(0), workers, file=file)
                return traced(model, example)

            return Variant(build, settings=settings)

        class Mixed(Net):
            variants = {"short": noting("short"), "long": noting("long", max_autotune=True)}
        """,
    )
    assert qualify(tmp_path, *UNTIMED).status == 0
    for name, more in (("long", 10), ("short", 16)):
        assert (tmp_path / name).read_text() == f"{os.nice(0)} {min(19, os.nice(0) + more)}\n"


@pytest.mark.skipif(sys.version_info < (3, 11, 9), reason="torch compiles no candidate ahead on this Python")
def test_a_candidate_that_torch_gave_up_waiting_for_gets_a_note(tmp_path):
    write(
        tmp_path,
        """
        from torch._inductor import config

        config.freezing = True  # or a CPU has no candidate to compile

        def tuned(seconds):
            return inductor(options={"max_autotune": True, "precompilation_timeout_seconds": seconds})

        class Product(Net):
            variants = {"hasty": tuned(1), "patient": tuned(600)}

            def model(self, device):
                return nn.Linear(16, 16).eval()
        """,
    )
    ran = qualify(tmp_path, *UNTIMED, "--qualify-cache=gate", "--qualify-jobs=1")
    assert ran.verdicts == {"hasty": "qualified", "patient": "qualified"}
    noted = {name for name in ran.verdicts if any("max-autotune dropped" in note for note in ran.result(name)["notes"])}
    assert noted == {"hasty"}
