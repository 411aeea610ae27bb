"""Packages and FP8 under what a GPU service does to them."""

import copy
import gc

import pytest
import torch
from torch import nn
from torch.export import Dim

from torchqual import Bucket, Dispatcher, Example, Package, aoti, buckets, fp8, inductor, orientations, startup_gate
from torchqual.recipes.fp8 import BUDGET, HARDWARE

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.conv = nn.Conv2d(8, 8, 3)
        self.register_buffer("steps", torch.zeros(8, 1, 1))
        self.cuda().requires_grad_(False)

    def forward(self, image, tally):
        tally.add_(1)
        self.steps += 1
        return nn.functional.gelu(self.conv(image)) * self.steps


def call():
    return torch.linspace(-1, 1, 2 * 8 * 32 * 32, device="cuda").view(2, 8, 32, 32), torch.zeros(7, device="cuda")


def assert_close(found, wanted):
    torch.testing.assert_close(found, wanted, atol=1e-2, rtol=1e-2)  # cuDNN rounds to TF32


@pytest.fixture(scope="module")
def path():
    return aoti()(Stateful(), Example(call())).forward.path


def test_a_package_under_autocast_gives_the_same_bits(path):
    wanted = Package(path)(*call())
    with torch.autocast("cuda", torch.bfloat16):
        assert torch.equal(Package(path)(*call()), wanted)
    assert_close(wanted, Stateful()(*call()))


def test_a_package_keeps_its_write_to_a_misaligned_input(path):
    tallies = torch.zeros(2, 7, device="cuda")
    Package(path)(call()[0], tallies[1])
    assert tallies.tolist() == [[0] * 7, [1] * 7]


def test_a_time_step_that_is_a_view_into_its_schedule_is_not_copied(capfd):
    class Timed(nn.Module):
        def forward(self, x, time):
            return x * time.sin()

    x, schedule = torch.rand(64, 64, device="cuda"), torch.rand(4, device="cuda")
    package = aoti()(Timed(), Example((x, schedule[:1])))
    package(x, schedule[:1])
    capfd.readouterr()
    before = torch.cuda.memory_stats()["allocation.all.allocated"]
    found = package(x, schedule[1:2])
    assert torch.cuda.memory_stats()["allocation.all.allocated"] - before == 1
    assert_close(found, Timed()(x, schedule[1:2]))
    assert not capfd.readouterr().err


def test_a_package_has_its_own_state_in_each_handle(path):
    first, second = Package(path), Package(path)
    once = first(*call())
    twin = copy.deepcopy(first)
    assert_close(second(*call()), once)
    assert_close(twin(*call()), 2 * once)
    assert [each.state()["steps"].unique().item() for each in (first, second, twin)] == [1, 1, 2]


def test_a_package_loads_on_the_current_gpu_by_default(path):
    package = Package(path)
    package.load()
    package(*call())
    assert list(package._runners) == [torch.cuda.current_device()]


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_package_on_another_gpu_leaves_the_current_device_alone(path):
    package = Package(path)
    package.load("cuda:1")
    assert torch.cuda.current_device() == 0
    assert_close(package(*(each.to("cuda:1") for each in call())).to("cuda:0"), Stateful()(*call()))
    assert torch.cuda.current_device() == 0


def distance(found, wanted):
    return ((found.float() - wanted.float()).norm() / wanted.float().norm()).item()


FRAMES = {"input": {0: Dim("frames", min=3, max=21)}}


@pytest.mark.parametrize("granularity", ["row", "tensor"])
@pytest.mark.parametrize("recipe", ["eager", "jit", "buckets"])
def test_fp8_survives_zeros_at_every_number_of_frames(granularity, recipe):
    if lacking := HARDWARE.lacking(torch.device("cuda")):
        pytest.skip(lacking)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(256, 512), nn.GELU(), nn.Linear(512, 256)).cuda().bfloat16().requires_grad_(False)
    model[0].weight[3] = 0
    clips = [torch.randn(frames, 1024, 256).cuda().bfloat16() for frames in (5, 3, 21)]
    clips[1].zero_()
    clips[2][:, 100:] = 0
    wanted = [model(clip) for clip in clips]
    inner = {
        "eager": lambda model, example: model,
        "jit": inductor(dynamic=True),
        "buckets": buckets({"only": Bucket()}, FRAMES),
    }[recipe]
    with torch.no_grad():
        served = fp8(inner, granularity=granularity)(model, Example((clips[0],)))
        for clip, each in zip(clips, wanted, strict=True):
            assert distance(served(clip), each) < BUDGET.relative_rms
    if recipe == "buckets":
        folder = served.forward.path
        del served
        gc.collect()
        before = torch.cuda.memory_allocated()
        Dispatcher(folder).load("cuda")
        gc.collect()
        assert torch.cuda.memory_allocated() <= before


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.up, self.down = nn.Linear(256, 512), nn.Linear(512, 256)
        self.cuda().bfloat16().requires_grad_(False)

    def forward(self, video):
        return self.down(nn.functional.gelu(self.up(video)))


@pytest.mark.parametrize("granularity", ["row", "tensor"])
def test_the_gate_swaps_in_fp8_buckets_under_one_lease(granularity):
    if lacking := HARDWARE.lacking(torch.device("cuda")):
        pytest.skip(lacking)
    model, leases = Block(), []
    wide, tall = (torch.randn(size, device="cuda").bfloat16() for size in ((5, 4, 6, 256), (21, 6, 4, 256)))
    wide[3:] = 0
    wanted, size = model(tall), sum(weight.nbytes for weight in model.parameters())
    packages = buckets(orientations("video", axes=(1, 2)), {"video": FRAMES["input"]})
    recipe = fp8(packages, granularity=granularity)
    result = startup_gate(model, [wide], recipe=recipe, strict=True, lease=lambda step: leases.append(step) or step)
    assert (len(leases), result.released_bytes, type(model.forward)) == (1, size, Dispatcher)
    assert 0.01 < distance(model(tall), wanted) < BUDGET.relative_rms
