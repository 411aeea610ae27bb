"""What a run does meanwhile, and what it does only once."""

from collections import Counter

import pytest
from projects import UNTIMED, qualify, write
from trials import CPU, Net

from torchqual.declare.subject import Subject
from torchqual.record.reference import record_reference, recorded_once

HELPERS = """
        def after(name):
            def build(model, example):
                while not os.path.exists(name):
                    time.sleep(0.1)
                time.sleep(1)
                open("slow is built", "w").close()
                return traced(model, example)
            return build

        def log(text):
            with open("log", "a") as file:
                print(text, file=file)
"""


def test_a_users_test_waits_only_for_its_own_variant_and_other_tests_for_all(tmp_path):
    write(
        tmp_path,
        HELPERS
        + """
        class Quick(Net):
            variants = {"quick": traced}

            def test_meanwhile(self, compiled):
                assert not os.path.exists("slow is built")
                open("tested", "w").close()

        def test_of_something_else():
            assert os.path.exists("slow is built")

        class Slow(Net):
            variants = {"slow": after("tested")}
        """,
    )
    ran = qualify(tmp_path, *UNTIMED, "--qualify-jobs=3", "--qualify-timeout=90")
    assert (ran.status, ran.verdicts) == (0, {"quick": "qualified", "slow": "qualified"})


def test_a_warm_start_does_not_wait_for_the_longest_build(tmp_path):
    write(
        tmp_path,
        HELPERS
        + """
        def restarting(model, example):
            if sys.argv[-1].endswith("warm.job"):
                open("restarted", "w").close()
            return traced(model, example)

        class Both(Net):
            variants = {"quick": restarting, "slow": after("restarted")}
        """,
    )
    ran = qualify(tmp_path, "--qualify-timeout=90")
    assert (ran.status, ran.verdicts) == (0, {"quick": "qualified", "slow": "qualified"})


def test_variants_share_their_eager_and_golden_results_also_in_sweeps(tmp_path):
    write(
        tmp_path,
        HELPERS
        + """
        from torchqual import Sweep

        class Logging(nn.Linear):
            step = "plain"

            def forward(self, x):
                if x.dtype == torch.float64:
                    log(f"{len(x)}-{self.step}")
                return super().forward(x)

        def rounded(model):
            for weight in model.parameters():
                weight.data = weight.data.half().to(weight.dtype)
            model.step = "rounded"
            return model

        def plain(model, example):
            return traced(model, example)

        class Step:
            def __call__(self, model):
                return rounded(model)

            def __eq__(self, other):
                raise TypeError("as for a dataclass that holds a tensor")

        RECIPE, LOSSY = inductor(backend="eager"), Lossy(Step(), Bounds(relative_rms=0.01))

        class Shared(Net):
            variants = {"a": RECIPE, "b": RECIPE, "c": Variant(RECIPE, lossy=LOSSY), "d": Variant(RECIPE, lossy=LOSSY)}
            variants["own"] = Variant(plain, lossy=Lossy(Step(), LOSSY.budget))
            sweep = Sweep(sizes={"rows": [1, 5]}, axes={0: {0: "rows"}})

            def model(self, device):
                return Logging(16, 16)
        """,
    )
    ran = qualify(tmp_path, *UNTIMED)
    assert set(ran.verdicts.values()) == {"qualified"}
    goldens = Counter((tmp_path / "log").read_text().split())
    assert goldens == {"8-plain": 2, "8-rounded": 4, "1-plain": 1, "5-plain": 1, "1-rounded": 2, "5-rounded": 2}


def test_a_sweep_takes_no_reference_that_a_patch_or_another_drawn_object_made(tmp_path):
    write(
        tmp_path,
        """
        from hypothesis import strategies as st
        from torchqual import Sweep

        def activation(x):
            return x.relu()

        class Activated(nn.Linear):
            def forward(self, x, last=nn.Identity()):
                return last(activation(super().forward(x)) - 1)

        def patching(model, example):
            globals()["activation"] = lambda x: x.relu() + 0.1 * (len(x) == 1)
            return traced(model, example)

        def wrong(model, example):
            compiled = traced(model, example)
            return lambda x: compiled(x) + 0.1 * (len(x) == 1)

        class Patched(Net):
            variants = {"patching": patching, "right": inductor(backend="eager"), "wrong": wrong}
            sweep = Sweep(sizes={"rows": [1, 5]}, axes={0: {0: "rows"}})

            def model(self, device):
                return Activated(16, 16)

        class Drawn(Patched):
            variants = {"one": inductor(backend="eager"), "other": inductor(backend="eager")}
            sweep = Sweep(strategy=st.sampled_from([(torch.ones(2, 16), nn.LeakyReLU(slope)) for slope in (0.1, 0.5)]))
        """,
    )
    verdicts = qualify(tmp_path, *UNTIMED, "--qualify-jobs=1").verdicts
    assert [verdicts[name] for name in ("right", "one", "other", "wrong")] == [*["qualified"] * 3, "failed"]


def test_a_sweep_on_shared_references_still_finds_a_fault(tmp_path):
    write(
        tmp_path,
        HELPERS
        + """
        from torchqual import Sweep

        def wrong_on_five_rows(graph, inputs):
            return lambda *args: [each + 0.1 * (len(each) == 5) for each in graph(*args)]

        class Counted(nn.Linear):
            def forward(self, x):
                if x.dtype == torch.float64:
                    log(len(x))
                return super().forward(x)

        class Shared(Net):
            variants = {"right": inductor(backend="eager"), "wrong": inductor(backend=wrong_on_five_rows)}
            sweep = Sweep(sizes={"rows": [1, 5]}, axes={0: {0: "rows"}})

            def model(self, device):
                return Counted(16, 16)
        """,
    )
    ran = qualify(tmp_path, *UNTIMED, "--qualify-jobs=1")
    assert ran.verdicts == {"right": "qualified", "wrong": "failed"}
    assert "the smallest failing input is rows=5" in ran.result("wrong")["reason"]
    assert (tmp_path / "log").read_text().split().count("1") == 1


def test_a_reference_that_cannot_be_stored_still_serves(tmp_path):
    path, reference = tmp_path / "reference.pt", record_reference(Subject(Net, CPU))
    path.with_suffix(".partial").symlink_to("/dev/full")
    assert recorded_once(path, lambda: reference) is reference
    assert not [file for file in tmp_path.iterdir() if file.suffix != ".lock"]


@pytest.mark.parametrize(("fixtures", "tunes"), [("compiled, benchmark", False), ("compiled", True)])
def test_a_users_test_waits_for_all_builds_if_it_or_they_time_anything(tmp_path, fixtures, tunes):
    write(
        tmp_path,
        HELPERS
        + f"""
        def slow(model, example):
            from torch._inductor.runtime.benchmarking import benchmarker
            if {tunes}:
                benchmarker.benchmark_cpu(lambda: None, warmup=1, rep=1)
            open("begun", "w").close()
            time.sleep(10)
            open("all are built", "w").close()
            return traced(model, example)

        class Quick(Net):
            variants = {{"quick": after("begun")}}

            def test_afterwards(self, {fixtures}):
                assert os.path.exists("all are built")

        class Slow(Net):
            variants = {{"slow": slow}}
        """,
    )
    assert qualify(tmp_path, *UNTIMED, "--qualify-jobs=3").status == 0


def test_with_a_seat_for_each_no_build_waits_for_another_class_to_be_recorded(tmp_path):
    write(
        tmp_path,
        HELPERS
        + """
        def announced(model, example):
            open("last is built", "w").close()
            return traced(model, example)

        def stepped(model):
            log(os.path.basename(sys.argv[-1]))
            return model

        class First(Net):
            variants = {"first": traced}

        class Longest(Net):
            variants = {"tuned": Variant(traced, settings={"max_autotune": True}, lossy=Lossy(stepped, Bounds(max=0)))}

            def inputs(self, device):
                deadline = time.monotonic() + 90
                while not os.path.exists("last is built"):
                    assert time.monotonic() < deadline
                    time.sleep(0.1)
                return super().inputs(device)

        class Last(Net):
            variants = {"last": announced, "wrong": 3}
        """,
    )
    ran = qualify(tmp_path, *UNTIMED, "--qualify-jobs=8")
    assert ran.verdicts == {"first": "qualified", "tuned": "qualified", "last": "qualified", "wrong": "incomplete"}
    assert set((tmp_path / "log").read_text().split()) <= {"reference.job", "build.job"}
