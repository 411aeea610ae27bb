"""What a run does meanwhile, and what it does only once."""

from collections import Counter

import pytest
from projects import UNTIMED, qualify, write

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


@pytest.mark.slow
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

        def wrong_on_one_row(model, example):
            compiled = traced(model, example)
            return lambda x: compiled(x) + 0.1 * (len(x) == 1)

        LOSSY = Lossy(rounded, Bounds(relative_rms=0.01))

        class Shared(Net):
            variants = {"a": traced, "b": traced}
            variants |= {"c": Variant(traced, lossy=LOSSY), "d": Variant(wrong_on_one_row, lossy=LOSSY)}
            sweep = Sweep(sizes={"rows": [1, 5]}, axes={0: {0: "rows"}})

            def model(self, device):
                return Logging(16, 16)
        """,
    )
    ran = qualify(tmp_path, *UNTIMED)
    assert ran.verdicts == {"a": "qualified", "b": "qualified", "c": "qualified", "d": "failed"}
    assert "rows=1" in ran.result("d")["reason"]
    goldens = Counter((tmp_path / "log").read_text().split())
    del goldens["1-rounded"]  # the failure is judged again on further samples
    assert goldens == {"8-plain": 2, "8-rounded": 2, "1-plain": 1, "5-plain": 1, "5-rounded": 1}


@pytest.mark.slow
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
