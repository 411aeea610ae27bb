"""What only a GPU can show: device memory, CUDA graphs and real autotuning."""

import shutil

import pytest
import torch
from foreign_packages import relabelled
from projects import UNTIMED, qualify_afresh, write

from fixtures import video_transformer
from fixtures.clip import read_frames
from fixtures.matting.network import load_matting
from fixtures.matting.pipeline import FRAMES, matte_clip
from torchqual import Bounds, Package, aoti, capture, startup_gate
from torchqual._util.devices import release_memory
from torchqual.recipes.packages.archive import build_machine

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
CUDA = "--qualify-device=cuda"


def test_the_start_up_gate_frees_the_eager_weights():
    model, frames = load_matting("cuda"), read_frames(None, FRAMES, (1024, 1024)).cuda()
    size, before = sum(each.nbytes for each in model.state_dict().values()), torch.cuda.memory_allocated()
    result = startup_gate(model, [frames], run=matte_clip, bounds=Bounds(mean=0.002, p99=0.02), strict=True)
    print(f"the gate freed {before - torch.cuda.memory_allocated()} bytes for {size} of weights")
    assert result.released_bytes == size
    assert before - torch.cuda.memory_allocated() >= size
    assert matte_clip(model, frames).isfinite().all()


def memory_in_use():
    """What this process holds through torch, and what all processes hold on the card in any other way."""
    free, total = torch.cuda.mem_get_info()
    return torch.tensor([torch.cuda.memory_allocated(), total - free - torch.cuda.memory_reserved()])


def mebibytes_added_by(path):
    """By loading a package: through torch, and outside it.

    The driver counts other processes too, and they come and go, so this is the median of several loads.
    """
    added = []
    for _ in range(9):
        release_memory()
        package, before = Package(path), memory_in_use()
        package.load("cuda")
        added.append(memory_in_use() - before)
        del package
    return (torch.stack(added).median(dim=0).values / 2**20).tolist()


@pytest.mark.parametrize("variant", ["bf16", "fp8"])
def test_a_second_package_adds_no_second_copy_of_the_weights(variant, tmp_path):
    from qualification.test_video_transformer import VideoTransformer

    options = {"size": "full"}
    model, (noise,) = (
        video_transformer.load_transformer(options, "cuda"),
        video_transformer.requests(options, "cuda")[0],
    )
    example = capture(model, lambda model: video_transformer.sample(options, model, noise))
    first, second = VideoTransformer.variants[variant](model, example).forward.packages
    # In another folder it has a weights file of its own, so the measure must show a second copy.
    unshared = shutil.copytree(second.path.parent, tmp_path / "copy") / second.path.name
    weights = first.path.with_name("weights.pt").stat().st_size / 2**20
    del model
    added = {"first": mebibytes_added_by(first.path)}
    first.load("cuda")
    added |= {"second": mebibytes_added_by(second.path), "unshared": mebibytes_added_by(unshared)}
    print(f"{variant}: {weights:.0f} MiB of weights; MiB added through torch and outside it: {added}")
    assert sum(added["first"]) == pytest.approx(weights, rel=0.1)
    assert sum(added["second"]) <= 0.1 * sum(added["first"])
    assert sum(added["unshared"]) == pytest.approx(weights, rel=0.1)


def test_loading_warns_of_another_gpu_and_not_of_this_one(tmp_path, caplog):
    model, x = torch.nn.Linear(8, 8).cuda().eval(), torch.ones(2, 8, device="cuda")
    native = aoti()(model, capture(model, lambda model: model(x))).forward
    ours = "{}{}".format(*torch.cuda.get_device_capability())
    assert build_machine(native.path)["AOTI_COMPUTE_CAPABILITY"] == ours
    foreign = relabelled(native, tmp_path, AOTI_COMPUTE_CAPABILITY="35")
    native.load("cuda")
    assert "compute capability" not in caplog.text
    Package(foreign).load("cuda")
    assert f"compiled for compute capability 35, and this GPU has {ours}" in caplog.text


def test_a_handled_lack_of_memory_earns_one_more_build_alone(tmp_path):
    write(
        tmp_path,
        """
        def wrong_after_handling(name, *, again):
            def build(model, example):
                if os.path.exists(name) and not again:
                    return traced(model, example)
                open(name, "w").close()
                with pytest.raises(torch.OutOfMemoryError):
                    torch.empty(2**42, dtype=torch.uint8, device="cuda")
                return off_by(1e-2)(model, example)
            return logged(name, build)

        class Crowded(Net):
            variants = {
                "once": wrong_after_handling("once", again=False),
                "always": wrong_after_handling("always", again=True),
                "roomy": logged("roomy", off_by(1e-2)),
            }
        """,
    )
    ran = qualify_afresh(tmp_path, CUDA, *UNTIMED, "--qualify-jobs=3")
    assert ran.verdicts == {"once": "qualified", "always": "failed", "roomy": "failed"}
    assert sorted((tmp_path / "builds.log").read_text().split()) == ["always", "always", "once", "once", "roomy"]


def test_a_model_that_barely_fits_is_qualified_with_golden(tmp_path):
    write(
        tmp_path,
        """
        LAYERS, WIDTH = 32, 4096
        torch.cuda.set_per_process_memory_fraction(1.5 * LAYERS * WIDTH**2 * 2 / torch.cuda.mem_get_info()[1])

        class Large(Qualification):
            variants = {"jit": inductor()}

            def model(self, device):
                layers = [nn.Linear(WIDTH, WIDTH, device=device, dtype=torch.bfloat16) for _ in range(LAYERS)]
                return nn.Sequential(*layers)

            def inputs(self, device):
                return [torch.randn(64, WIDTH, device=device, dtype=torch.bfloat16)]
        """,
    )
    result = qualify_afresh(tmp_path, CUDA).result("jit")
    assert result.verdict == "qualified"
    assert result.outputs[0].noise > 0
    assert not result.latency.interleaved


def test_cuda_graphs_are_safe_in_the_recipe_and_caught_without_it(tmp_path):
    write(
        tmp_path,
        """
        class Graphs(Net):
            variants = {
                "copied": inductor(mode="reduce-overhead"),
                "declared": inductor(mode="reduce-overhead", copy_outputs=False),
                "raw": lambda model, example: torch.compile(model, mode="reduce-overhead"),
            }
        """,
    )
    ran = qualify_afresh(tmp_path, CUDA, *UNTIMED)
    assert ran.verdicts == {"copied": "qualified", "declared": "qualified", "raw": "failed"}
    assert ran.kinds("raw") == {"side_effects": {"aliasing"}}


def test_the_replayed_cuda_graph_is_judged(tmp_path):
    write(
        tmp_path,
        """
        @torch.library.custom_op("tests::doubled", mutates_args=())
        def doubled(x: torch.Tensor, lost_in_capture: bool) -> torch.Tensor:
            return x * (0 if lost_in_capture and torch.cuda.is_current_stream_capturing() else 2)

        doubled.register_fake(lambda x, _: torch.empty_like(x))

        class Right(Net):
            variants, lost = {"right": inductor(mode="reduce-overhead")}, False

            def model(self, device):
                net = super().model(device)
                return lambda x: doubled(net(x), self.lost).tanh()

            def inputs(self, device):
                return super().inputs(device)[:1]

        class Wrong(Right):
            variants, lost = {"wrong": inductor(mode="reduce-overhead")}, True

        class Dropping(Net):
            variants = {"random": inductor(mode="reduce-overhead")}

            def model(self, device):
                return nn.Sequential(super().model(device), nn.Dropout(0.3))
        """,
    )
    ran = qualify_afresh(tmp_path, CUDA, *UNTIMED, "--qualify-jobs=3")
    assert ran.verdicts == {"right": "qualified", "wrong": "failed", "random": "qualified"}
    assert [(each.kind, each.repeat) for each in ran.findings("wrong")] == [("values", 1)]


def test_a_random_cuda_graph_raises_no_alarm_when_the_gpu_is_busy_at_its_capture(tmp_path):
    write(
        tmp_path,
        """
        CYCLES = 2 * 10**8
        begin = torch.cuda.CUDAGraph.capture_begin

        def late_begin(graph, *args, **kwargs):
            torch.cuda._sleep(CYCLES)
            begin(graph, *args, **kwargs)

        # What the capture queues then runs during the first replay, before its dropout.
        torch.cuda.CUDAGraph.capture_begin = late_begin

        @torch.library.custom_op("tests::slow_in_replay", mutates_args=())
        def slow_in_replay(x: torch.Tensor) -> torch.Tensor:
            if torch.cuda.is_current_stream_capturing():
                torch.cuda._sleep(3 * CYCLES)
            return x.clone()

        slow_in_replay.register_fake(lambda x: torch.empty_like(x))

        class Dropping(Net):
            variants = {"random": inductor(mode="reduce-overhead")}

            def model(self, device):
                net = super().model(device)
                return lambda x: nn.functional.dropout(slow_in_replay(net(x)), 0.3)
        """,
    )
    assert qualify_afresh(tmp_path, CUDA, *UNTIMED).verdicts == {"random": "qualified"}


def test_tf32_raises_no_false_alarm_and_hides_no_fault(tmp_path):
    write(
        tmp_path,
        """
        torch.set_float32_matmul_precision("high")

        class Rounded(Qualification):
            variants = {"jit": inductor(), "packaged": aoti(), "wrong": off_by(1e-3)}

            def model(self, device):
                return nn.Sequential(nn.Conv2d(32, 64, 3), nn.GELU(), nn.Linear(64, 64)).to(device)

            def inputs(self, device):
                return [torch.randn(2, 32, 66, 66, device=device)]
        """,
    )
    ran = qualify_afresh(tmp_path, CUDA, *UNTIMED)
    assert ran.verdicts == {"jit": "qualified", "packaged": "qualified", "wrong": "failed"}
    assert ran.result("jit").precision == "tf32"


@pytest.mark.skipif(torch.__version__ >= "2.12", reason="this torch keeps most of its tuning results itself")
@pytest.mark.parametrize("repaired", [True, False])
def test_only_with_the_repair_does_a_warm_start_time_nothing(pytestconfig, tmp_path, repaired):
    decoder = ["qualification/test_video_vae.py::VAEDecode", "--size=smoke", "-k", "restart", CUDA]
    environment = {"TORCHQUAL_AUTOTUNE_REUSE": str(int(repaired))}
    result = qualify_afresh(pytestconfig.rootpath, *decoder, report=tmp_path, env=environment).result("static")
    print(result.startup)
    assert result.verdict == ("qualified" if repaired else "failed")
    assert (result.startup.warm_retuned == 0) == repaired
    assert result.startup.warm.same_bits or not repaired
