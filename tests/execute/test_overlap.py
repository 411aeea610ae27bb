"""What a run does meanwhile, and what it does only once."""

from collections import Counter

import pytest
from projects import UNTIMED, qualify, write
from trials import CPU, Net

from torchqual.declare.subject import Subject
from torchqual.record.reference import record_reference
from torchqual.trial.probe import recorded_once

# Builds that only wait for one another, in place of real ones.
WAITING = """
import threading
from torchqual._util.turns import device_lock, sharing_device, turn
from torchqual.execute.executors import Executor
from torchqual.execute.result import PhaseResult
from torchqual.findings import CheckId
from torchqual.plugin.run import EXECUTOR

class Waiting(Executor):
    begun, tested, built = threading.Event(), threading.Event(), threading.Event()

    def run(self, job, work):
        if job.variant == "slow":
            with sharing_device(device_lock(job.folders.own, job.device)), turn(alone=TUNES):
                self.begun.set()
            self.tested.wait(PATIENCE)
            self.built.set()
        assert self.begun.wait(30)
        return PhaseResult(made_all_calls=True, completed=set(CheckId))

def pytest_configure(config):
    config.stash[EXECUTOR] = Waiting()
"""
LOG = """
def log(text):
    with open("log", "a") as file:
        print(text, file=file)
"""


@pytest.mark.parametrize(
    ("fixtures", "tunes", "waits"),
    [("compiled", False, False), ("compiled, benchmark", False, True), ("compiled", True, True)],
)
def test_a_users_test_waits_for_other_builds_only_if_it_or_they_time_anything(tmp_path, fixtures, tunes, waits):
    (tmp_path / "conftest.py").write_text(
        WAITING.replace("TUNES", str(tunes)).replace("PATIENCE", "1" if waits else "30")
    )
    write(
        tmp_path,
        f"""
        from conftest import Waiting

        class Quick(Net):
            variants = {{"quick": traced}}

            def test_meanwhile(self, {fixtures}):
                assert Waiting.built.is_set() == {waits}
                Waiting.tested.set()

        def test_of_something_else():
            assert Waiting.built.is_set()

        class Slow(Net):
            variants = {{"slow": traced}}
        """,
    )
    ran = qualify(tmp_path, *UNTIMED, "--qualify-jobs=3", children=True)
    assert (ran.status, ran.verdicts) == (0, {"quick": "qualified", "slow": "qualified"})


def test_variants_share_their_eager_and_golden_results_also_in_sweeps(tmp_path):
    source = """
from torchqual import Sweep

class Logging(nn.Linear):
    step = "plain"

    def forward(self, x):
        if x.dtype == torch.float64 and len(x) != 8:
            log(f"{len(x)}-{self.step}")
        return super().forward(x)

class Step:
    def __call__(self, model):
        for weight in model.parameters():
            weight.data = weight.data.half().to(weight.dtype)
        model.step = "rounded"
        return model

    def __eq__(self, other):
        raise TypeError("as for a dataclass that holds a tensor")

def wrong_on_five_rows(graph, inputs):
    return lambda *args: [each + 100 * (len(each) == 5) for each in graph(*args)]

RECIPE, LOSSY = inductor(backend="eager"), Lossy(Step(), Bounds(relative_rms=0.01))

class Shared(Net):
    variants = {"a": RECIPE, "b": RECIPE, "c": Variant(RECIPE, lossy=LOSSY), "d": Variant(RECIPE, lossy=LOSSY)}
    variants["own"] = Variant(RECIPE, lossy=Lossy(Step(), LOSSY.budget))
    variants["wrong"] = inductor(backend=wrong_on_five_rows)
    sweep = Sweep(sizes={"rows": [1, 5]}, axes={0: {0: "rows"}})

    def model(self, device):
        return Logging(16, 16)

class Drawn(Net):
    from hypothesis import strategies

    variants = {"one": RECIPE, "other": RECIPE}
    sweep = Sweep(strategy=strategies.sampled_from([(-torch.ones(2, 16), nn.LeakyReLU(slope)) for slope in (0.1, 0.5)]))

    def model(self, device):
        return lambda x, last=nn.Identity(): last(x - 1)
"""
    write(tmp_path, LOG + source)
    ran = qualify(tmp_path, *UNTIMED)
    assert {name for name, verdict in ran.verdicts.items() if verdict != "qualified"} == {"wrong"}
    assert [finding.point for finding in ran.findings("wrong")] == ["rows=5"]
    goldens = Counter((tmp_path / "log").read_text().split())
    assert goldens == {"1-plain": 1, "5-plain": 1, "1-rounded": 2, "5-rounded": 2}


def test_a_variant_that_patches_a_global_does_not_change_a_sweeps_eager_side(tmp_path):
    write(
        tmp_path,
        """
        from torchqual import Sweep

        def activation(x):
            return x.relu()

        def patching(model, example):
            globals()["activation"] = lambda x: x.relu() + 0.1 * (len(x) == 1)
            return traced(model, example)

        class Patched(Net):
            variants = {"patching": patching}
            sweep = Sweep(sizes={"rows": [1, 5]}, axes={0: {0: "rows"}})

            def model(self, device):
                return lambda x: activation(x - 0.5)
        """,
    )
    ran = qualify(tmp_path, *UNTIMED, children=True)
    assert [(each.check, each.kind, each.point) for each in ran.findings("patching")] == [("sweep", "values", "rows=1")]
    assert "rows=5" in ran.result("patching").sweep.tried


def test_a_reference_that_cannot_be_stored_still_serves(tmp_path):
    path, reference = tmp_path / "reference.pt", record_reference(Subject(Net, CPU))
    path.with_suffix(".partial").symlink_to("/dev/full")
    assert recorded_once(path, lambda: reference) is reference
    assert not [file for file in tmp_path.iterdir() if file.suffix != ".lock"]
