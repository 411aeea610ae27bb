import copy
import gc
import pickle
import shutil
import weakref
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.multiprocessing.reductions import StorageWeakRef

from torchqual import Bucket, Dispatcher, Example, Package, buckets, orientations, package
from torchqual._util.errors import ContractError, DeclarationError, PackageError
from torchqual.recipes.packages import buckets as recipe
from torchqual.recipes.packages.bucket_shapes import bucket_calls
from torchqual.recipes.packages.shared_weights import WEIGHTS, WeightTable

pytestmark = pytest.mark.xdist_group("buckets")

FRAMES = {"video": {0: Dim("frames", min=3, max=21)}}
TURNS = orientations("video")
WEIGHT_BYTES = 4 * 2**20


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.config = {"name": "net"}
        self.table = nn.Parameter(torch.randn(16, WEIGHT_BYTES // 64).T)
        self.register_buffer("rotary", torch.randn(16), persistent=False)
        self.register_buffer("calls", torch.zeros(16))
        self.registry = SimpleNamespace(owner=self)  # as diffusers' hook registry does

    def forward(self, video, row, gain=1.0):
        # A generated constant: the same name and shape in both packages, and other values.
        ramp = torch.tensor([float(index % video.shape[2]) for index in range(16)])
        self.calls.add_(1)
        return video[..., None] * self.table[row] * gain + self.rotary + ramp, self.calls.clone()


def call(frames=5, size=(6, 4)):
    return torch.randn(frames, *size), torch.tensor([7])


EXAMPLE = Example(call(), {"gain": 2.0})


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """The stand-in, and whether the eager weights outlived the build."""
    net = Net()
    weight = weakref.ref(net.table)
    stand_in = buckets(TURNS, FRAMES, path=tmp_path_factory.mktemp("shipped"))(net, EXAMPLE)
    del net
    gc.collect()
    return stand_in, weight() is not None


@pytest.fixture
def shipped(built):
    return built[0]


@pytest.fixture
def folder(shipped, tmp_path):
    return shutil.copytree(shipped.forward.path, tmp_path / "copy")


@pytest.mark.parametrize("frames", [3, 11, 21])
@pytest.mark.parametrize(("bucket", "size"), [("landscape", (4, 6)), ("portrait", (6, 4))])
def test_each_orientation_has_its_own_package_and_generated_constants(shipped, bucket, size, frames):
    arguments = call(frames, size)
    assert shipped.forward.bucket_of(*arguments, gain=2.0) == bucket
    torch.testing.assert_close(shipped(*arguments, gain=2.0)[0], Net()(*arguments, 2.0)[0])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (call(size=(6, 6)), "landscape: .* axis 1 must be 4; portrait: .* axis 2 must be 4"),
        (call(22), "from 3 to 21"),
        (call(2), "from 3 to 21"),
    ],
)
def test_what_no_bucket_accepts_is_refused_with_each_reason(shipped, arguments, message):
    with pytest.raises(ContractError, match=message):
        shipped(*arguments, gain=2.0)


def test_only_the_generated_constant_differs_between_the_packages(shipped):
    first, second = (each._keys for each in shipped.forward.packages)
    assert first.keys() == second.keys()
    (own,) = (name for name in first if first[name] != second[name])
    assert own not in ("model.table", "model.rotary", "model.calls")


def test_the_weights_are_on_disk_once(folder):
    sizes = {file.name: file.stat().st_size for file in folder.iterdir()}
    assert WEIGHT_BYTES < sizes.pop(WEIGHTS) < 1.01 * WEIGHT_BYTES
    assert sizes.keys() == {"landscape.pt2", "portrait.pt2", "buckets.json"}
    assert max(sizes.values()) < WEIGHT_BYTES


def test_the_weights_are_in_memory_once(folder):
    handle = Dispatcher(folder)
    handle.load()
    first, second = (each._runners[-1].weights for each in handle.packages)
    assert first is second
    # One write reaches both packages, so neither has a copy.
    max(first.values(), key=torch.numel).zero_()
    for size in ((4, 6), (6, 4)):
        video, row = call(size=size)
        assert torch.equal(handle(video, row, gain=2.0)[0], handle(video * 3, row, gain=2.0)[0])


def test_compiling_keeps_no_hold_on_the_eager_weights(built):
    assert not built[1]


def test_a_buffer_that_is_written_to_is_one_buffer(folder):
    handle = Dispatcher(folder)
    counts = [handle(*call(size=size), gain=2.0)[1][0].item() for size in ((4, 6), (6, 4), (4, 6))]
    assert counts == [1, 2, 3]
    torch.testing.assert_close(handle.state(), {"calls": torch.full((16,), 3.0)})


def test_each_handle_and_each_deep_copy_has_its_own_buffers(folder):
    def count(handle, size=(4, 6)):
        return handle(*call(size=size), gain=2.0)[1][0].item()

    first, second = Dispatcher(folder), Dispatcher(folder)
    assert not first.state()["calls"].any()
    assert [count(first), count(first), count(second)] == [1, 2, 1]
    twin = copy.deepcopy(first)
    assert [count(twin, (6, 4)), count(twin), count(first)] == [3, 4, 3]


def test_the_weights_are_freed_with_the_last_handle(folder):
    handle = Dispatcher(folder)
    handle.load()
    memory = StorageWeakRef(max(handle.packages[0]._runners[-1].weights.values(), key=torch.numel).untyped_storage())
    assert not memory.expired()
    del handle
    gc.collect()
    assert memory.expired()


@pytest.mark.parametrize("target", ["forward", "net"])
def test_the_stand_in_lets_the_eager_weights_go(folder, target):
    net = Net()
    stand_in = package(folder)(net if target == "forward" else SimpleNamespace(net=net), Example(target=target))
    part, weight = getattr(stand_in, "net", stand_in), weakref.ref(net.table)
    assert net.table.numel() == WEIGHT_BYTES // 4
    del net
    gc.collect()
    assert weight() is None
    assert (part.config, part.table.dtype) == ({"name": "net"}, torch.float32)
    assert part(*call(), gain=2.0)[0].shape == (5, 6, 4, 16)


def test_the_stand_in_pickles_as_its_path(shipped):
    arguments, data = call(size=(4, 6)), pickle.dumps(shipped, 0)
    assert len(data) < 10_000
    assert b"ctorchqual\nDispatcher\n" in data
    assert torch.equal(pickle.loads(data)(*arguments, gain=2.0)[0], shipped(*arguments, gain=2.0)[0])


def test_a_changed_bit_in_the_weights_is_refused(folder):
    data = bytearray((folder / WEIGHTS).read_bytes())
    data[len(data) // 2] ^= 1
    (folder / WEIGHTS).write_bytes(data)
    with pytest.raises(PackageError, match="not a whole weights file"):
        Dispatcher(folder).load()
    assert not recipe._is_whole(folder)


def test_a_call_captured_the_other_way_round_gives_the_same_packages(shipped, monkeypatch):
    def compiled_again(*_):
        pytest.fail("the packages were in the cache")

    monkeypatch.setattr(recipe, "compile_without_constants", compiled_again)
    turned = buckets(TURNS, FRAMES)(Net(), Example(call(size=(4, 6)), {"gain": 2.0}))
    for name, each in turned.forward.buckets.items():
        assert each.path.read_bytes() == shipped.forward.buckets[name].path.read_bytes()


def test_a_damaged_folder_names_its_cause(folder):
    weights = folder / WEIGHTS
    table = torch.load(weights)
    torch.save({key: value for key, value in table.items() if "rotary" not in key}, weights)
    with pytest.raises(PackageError, match=r"belongs to another build: it lacks the model\.rotary"):
        Dispatcher(folder).load()
    weights.write_bytes(weights.read_bytes()[:5000])
    with pytest.raises(PackageError, match="not a whole weights file"):
        Dispatcher(folder).load()
    weights.unlink()
    with pytest.raises(PackageError, match="ship the whole folder"):
        Package(folder / "portrait.pt2").load()
    (folder / "portrait.pt2").unlink()
    with pytest.raises(PackageError, match=r"portrait\.pt2 does not exist"):
        Dispatcher(folder)
    with pytest.raises(PackageError, match="not a folder of buckets"):
        Dispatcher(folder.parent)


def test_constants_are_shared_only_when_name_and_content_agree():
    table, cpu = WeightTable(), torch.device("cpu")
    first = table.add({"a": torch.zeros(2), "b": torch.zeros(2)}, cpu)
    second = table.add({"a": torch.zeros(2), "b": torch.ones(2)}, cpu)
    assert (first["a"] == second["a"], len(table)) == (True, 3)
    with pytest.raises(DeclarationError, match="is on cpu and the package runs on cuda"):
        table.add({"scale": torch.ones(2)}, torch.device("cuda"))
    with pytest.raises(DeclarationError, match="cannot be shared"):
        table.add({"packed": torch.ones(2).to_sparse()}, cpu)


def test_any_shapes_may_be_declared_each_with_its_own_range():
    long = {"video": {0: Dim("long", min=22, max=64)}}
    shapes = {"short": Bucket(), "long": Bucket({"video": {0: 30, -1: 9}}, long)}
    calls = bucket_calls(Net().forward, EXAMPLE, shapes, FRAMES)
    assert [each.args[0].shape for each, _ in calls.values()] == [(5, 6, 4), (30, 6, 9)]
    assert [dynamic for _, dynamic in calls.values()] == [each | {"row": None, "gain": None} for each in (FRAMES, long)]
    assert buckets(shapes).dynamic


@pytest.mark.parametrize(
    ("shapes", "dynamic", "message"),
    [
        ({}, None, "needs a dict from name to Bucket"),
        ({"../up": Bucket()}, None, "names a file"),
        ({"a": (4, 6)}, None, "write Bucket"),
        ({"a": Bucket({"video": {1: 0}})}, None, "not a positive integer"),
        ({"a": Bucket({"video": {3: 2}})}, None, "no axis 3"),
        (orientations("image"), None, "no tensor named 'image'; it has video, row"),
        (orientations("video", axes=(1, 1)), None, "a square has no orientations"),
        (TURNS, {"image": None}, "dynamic_shapes names 'image'"),
        ({"a": Bucket(), "b": Bucket({"video": {0: 9}})}, FRAMES, "'a' and 'b' accept the same calls"),
    ],
)
def test_a_bad_declaration_is_refused_before_compiling(shapes, dynamic, message):
    with pytest.raises(DeclarationError, match=message):
        buckets(shapes, dynamic)(Net(), EXAMPLE)
