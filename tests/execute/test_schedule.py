"""The scheduler, with an executor that builds nothing: order, overlap, shared memory and quiet for timing."""

import sys
import threading
import time
from dataclasses import dataclass, field

import pytest
import torch
from trials import CPU, Net, declare, traced

from torchqual import Bounds, Lossy, Variant
from torchqual.execute.executors import Executor
from torchqual.execute.job import Folders, Location
from torchqual.execute.pool import Pool
from torchqual.execute.result import PhaseResult
from torchqual.execute.schedule import Scheduler
from torchqual.execute.task import Task
from torchqual.findings import CheckId, Finding, Kind, Phase
from torchqual.record.recording import Recording
from torchqual.record.reference import Reference

PATIENCE_S = 30
TIMED = {CheckId.RESTART}


@dataclass
class Fake(Executor):
    """Does `acts[variant, phase](job)`, if there is one."""

    acts: dict = field(default_factory=dict)
    jobs: list = field(default_factory=list)

    def run(self, job, work):
        self.jobs.append(job)
        result = self.acts.get((job.variant, job.phase), lambda job: None)(job)
        return result if isinstance(result, PhaseResult) else PhaseResult(made_all_calls=True)

    def ran(self, variant):
        return [job.phase for job in self.jobs if job.variant == variant]


@pytest.fixture
def tasks_of(tmp_path):
    def make(variants, checks=(), **members):
        declared, shared = declare(variants=variants, **members), tmp_path / f"shared-{next(iter(variants))}"
        shared.mkdir()
        for name in variants:
            (tmp_path / name).mkdir()
        folders = {name: Folders(shared, tmp_path / name, tmp_path / f"failures-{name}") for name in variants}
        return [Task(name, declared, name, Location([], []), folders[name], frozenset(checks)) for name in variants]

    return make


def schedule(fake, tasks, jobs, cache=None, progress=lambda *_: None):
    """Each variant's build."""
    scheduler = Scheduler(fake, CPU, {}, cache, progress)
    with scheduler.building(tasks, jobs):
        scheduler.finish()
    return {task.variant: scheduler.result(task, Phase.BUILD) for task in tasks}


def waiting_for(event):
    def act(job=None):
        assert event.wait(PATIENCE_S)

    return act


def out_of_memory():
    return PhaseResult(breakdown=Finding(None, Kind.ERROR, "no room"), short_of_memory=True)


def test_work_shares_the_device_only_as_far_as_its_memory_goes():
    held, both = [], threading.Barrier(2, timeout=PATIENCE_S)

    def function(work):
        held.append(sum(each.need for each in pool.running))
        if work.need == 4:
            both.wait()

    with Pool(8, 10, lambda *_: None) as pool:
        for need in (4, 4, 7, 25):
            pool.submit(function, need)
        pool.drain()
    assert pool.most == 2
    assert set(held) <= {4, 8, 7, 25}


def test_work_that_keeps_several_cores_busy_holds_back_the_rest_and_the_longest_goes_next():
    started, queued = [], threading.Event()

    def function(work):
        started.append((work.priority, len(pool.running)))
        waiting_for(queued)()

    with Pool(4, 0, lambda *_: None) as pool:
        pool.submit(function, 0, jobs=4, priority=9)
        pool.drain(until=lambda: started)
        for priority in (1, 3, 2):
            pool.submit(function, 0, jobs=3, priority=priority)
        pool.drain(until=lambda: len(pool._queued) == 3)
        queued.set()
        pool.drain()
    assert started == [(9, 1), (3, 1), (2, 1), (1, 1)]


def test_timing_waits_until_every_neighbour_is_still():
    working, overlaps = set(), []

    def function(work):
        working.add(work)
        time.sleep(0.01 * work.need)
        working.remove(work)
        while not work.quiet():
            time.sleep(0.001)
        working.add(work)
        time.sleep(0.02)
        overlaps.append(len(working) - 1)
        working.remove(work)

    with Pool(3, 100, lambda *_: None) as pool:
        for need in (1, 9, 5, 2, 7):
            pool.submit(function, need)
        pool.drain()
    assert overlaps == [0] * 5


def test_the_longest_build_starts_first_and_shorter_ones_yield_to_it(tasks_of):
    fake = Fake()
    settings = {"plain": {}, "packaged": {"recipe": "aoti"}, "tuned": {"options": {"max_autotune": True}}}
    schedule(fake, tasks_of({name: Variant(traced, settings=each) for name, each in settings.items()}), jobs=1)
    assert [(job.variant, job.priority_drop) for job in fake.jobs] == [("tuned", 0), ("packaged", 2), ("plain", 2)]


def test_memory_that_a_neighbour_took_fails_nobody(tasks_of):
    together = threading.Barrier(3, timeout=PATIENCE_S)

    def meeting(name, *results):
        def act(job):
            if (tries := len(fake.ran(name))) == 1:
                together.wait()
            return results[tries - 1]

        return act

    plans = {"hog": [None], "crowded": [out_of_memory(), None], "greedy": [out_of_memory(), out_of_memory()]}
    fake = Fake({(name, Phase.BUILD): meeting(name, *results) for name, results in plans.items()})
    results = schedule(fake, tasks_of(dict.fromkeys(plans, traced)), jobs=3)
    assert {name: bool(each.breakdown) for name, each in results.items()} == {
        "hog": False,
        "crowded": False,
        "greedy": True,
    }
    assert [len(fake.ran(name)) for name in plans] == [1, 2, 2]


@pytest.mark.parametrize("error", [torch.OutOfMemoryError("no room"), RuntimeError("CUBLAS_STATUS_ALLOC_FAILED")])
def test_nor_does_it_cost_a_later_class_its_reference(tasks_of, error):
    hogging, refused = threading.Event(), threading.Event()

    def model():
        waiting_for(hogging)()
        if not refused.is_set():
            refused.set()
            raise error
        return Net().model(CPU)

    fake = Fake({("hog", Phase.BUILD): lambda job: (hogging.set(), waiting_for(refused)())})
    results = schedule(fake, tasks_of({"hog": traced}) + tasks_of({"late": traced}, model=model), jobs=2)
    assert [each.breakdown for each in results.values()] == [None, None]


def test_a_retried_warm_start_follows_a_cold_build_again(tasks_of):
    warm, caches = threading.Event(), []

    def build(job):
        cache = job.folders.own / "cache"
        caches.append(cache.exists())
        cache.mkdir()

    def first_warm_start(job):
        warm.set()
        return out_of_memory() if len(caches) == 1 else None

    acts = {("v", Phase.BUILD): build, ("v", Phase.WARM): first_warm_start, ("other", Phase.BUILD): waiting_for(warm)}
    schedule(fake := Fake(acts), tasks_of({"v": traced, "other": traced}, TIMED), jobs=2)
    assert (fake.ran("v"), caches) == (["build", "warm", "build", "warm"], [False, False])


def test_a_warm_start_does_not_wait_for_the_longest_build(tasks_of):
    restarted = threading.Event()
    fake = Fake({("quick", Phase.WARM): lambda job: restarted.set(), ("slow", Phase.BUILD): waiting_for(restarted)})
    schedule(fake, tasks_of({"quick": traced, "slow": traced}, TIMED), jobs=2)
    assert fake.ran("quick") == fake.ran("slow") == ["build", "warm"]


def test_no_later_phase_follows_a_build_that_broke(tasks_of):
    fake = Fake({("broken", Phase.BUILD): lambda job: PhaseResult(breakdown=Finding(None, Kind.CRASH, ""))})
    variants = {"broken": traced, "sound": traced}
    schedule(fake, tasks_of(variants, {*TIMED, CheckId.CARRIED_CACHE}, carried_caches=("folder",)), jobs=1)
    assert (fake.ran("broken"), fake.ran("sound")) == (["build"], ["build", "folder", "warm"])


def test_wrong_declarations_and_a_cache_that_cannot_be_written_stop_nobody(tasks_of, tmp_path):
    def build(job):
        (job.folders.own / "cache/inductor").mkdir(parents=True)
        (job.folders.own / "cache/inductor/entry").touch()

    (tmp_path / "gate").touch()
    tasks = tasks_of({"good": traced, "builtin": torch.relu}, TIMED)
    tasks += tasks_of({"carried": traced}, {CheckId.CARRIED_CACHE}, carried_caches=True)
    results = schedule(Fake({("good", Phase.BUILD): build}), tasks, jobs=2, cache=tmp_path / "gate")
    found = {name: each.breakdown and each.breakdown.kind for name, each in results.items()}
    assert found == {"good": None, "builtin": "declaration", "carried": "declaration"}
    assert len(results["good"].notes) == 1


@pytest.mark.parametrize("slow", ["tuned", "middle"], ids=["in pytest's process", "in a child"])
def test_with_room_for_all_no_build_waits_for_another_class_to_be_recorded(tasks_of, slow):
    built = threading.Event()

    def model():
        if slow == "tuned":
            waiting_for(built)()
        return Net().model(CPU)

    def record(job):
        if job.variant == slow:
            waiting_for(built)()
        Reference(Recording(), None, None).save(job.reference)

    variants = {"middle": traced, "tuned": Variant(traced, settings={"max_autotune": True}), "last": traced}
    tasks = [task for name, each in variants.items() for task in tasks_of({name: each}, model=model)]
    acts = {(name, Phase.REFERENCE): record for name in variants} | {("last", Phase.BUILD): lambda job: built.set()}
    results = schedule(fake := Fake(acts), tasks, jobs=8)
    assert [each.breakdown for each in results.values()] == [None] * 3
    assert [fake.ran(name) for name in variants] == [["reference", "build"], ["build"], ["reference", "build"]]


def test_why_a_child_could_not_record_is_shown_though_the_second_try_holds(tasks_of):
    tasks, said = [task for name in ("first", "second", "crowded") for task in tasks_of({name: traced})], []
    fake = Fake({("crowded", Phase.REFERENCE): lambda job: out_of_memory()})
    results = schedule(fake, tasks, jobs=8, progress=lambda ended, _: said.extend(ended))
    assert results["crowded"].breakdown is None
    assert sum(out_of_memory().breakdown.text in line for line in said) == 1


def test_what_a_child_could_not_record_is_recorded_again_and_reported(tasks_of):
    def model():
        raise KeyError("no such checkpoint")

    tasks = tasks_of({"first": traced}) + tasks_of({"second": traced}) + tasks_of({"broken": traced}, model=model)
    results = schedule(fake := Fake(), tasks, jobs=8)
    assert fake.ran("broken") == ["reference"]
    assert (results["broken"].breakdown.kind, results["broken"].breakdown.status) == ("eager", "incomplete")
    assert (results["first"].breakdown, results["second"].breakdown) == (None, None)


@pytest.mark.parametrize(
    ("members", "named"),
    [
        ({"golden": lambda self, device: {}["weights"]}, "`golden`"),
        ({"model": lambda self, device: sys.exit("no weights")}, "`model`"),
        ({"inputs": lambda self, device: 1 / 0}, "`inputs`"),
        ({"run": lambda self, model, x: model(x) + 1 // (len(x) - 3)}, "call 2"),
    ],
)
def test_an_eager_side_that_breaks_is_incomplete_and_its_place_is_named(tasks_of, members, named):
    (task,) = tasks_of({"v": traced})
    task.declared.model = lambda self, device: torch.nn.Tanh()
    task.declared.inputs = lambda self, device: [torch.ones(2), torch.ones(3)]
    for name, member in members.items():
        setattr(task.declared, name, member)
    breakdown = schedule(Fake(), [task], jobs=1)["v"].breakdown
    assert (breakdown.kind, breakdown.status) == ("eager", "incomplete")
    assert named in breakdown.text


def test_a_lossy_step_that_raises_is_named(tasks_of):
    variant = Variant(traced, lossy=Lossy(lambda model: {}["scale"], Bounds(mean=1)))
    assert "lossy step" in schedule(Fake(), tasks_of({"v": variant}), jobs=1)["v"].breakdown.text
