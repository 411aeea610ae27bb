import copy
import dataclasses
import json
import pickle
import platform
import struct
import subprocess
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from foreign_packages import relabelled
from subclass_toy import Scaled
from torch import nn
from torch.export import Dim

from torchqual import Example, Package, aoti, capture, package
from torchqual._util.errors import ContractError, DeclarationError, PackageError
from torchqual.declare.variant import Store
from torchqual.recipes.packages import aoti as recipe
from torchqual.recipes.packages.aoti import build_package, export_program, package_key
from torchqual.recipes.packages.archive import DESCRIPTION, PF_X, PT_GNU_STACK, clear_executable_stack
from torchqual.recipes.packages.shipping import ship

pytestmark = pytest.mark.xdist_group("aoti")


@dataclasses.dataclass
class Result:
    image: torch.Tensor


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.arange(1.0, 4).view(3, 1, 1))
        self.unused = nn.Parameter(torch.ones(100_000))
        self.label = "net"

    def forward(self, image, tally, gain=1.0):
        tally[:, 0].add_(1)
        return Result(image * self.scale * gain)


def call(batch=4):
    return torch.randn(batch, 3, 5, 6), torch.zeros(batch, 2)


BATCH = 2 * Dim("half", min=1, max=4)
SHAPES = {"image": {0: BATCH}, "tally": {0: BATCH}, "gain": None}
EXAMPLE = Example(call(), {"gain": 2.0})


@pytest.fixture(scope="module")
def shipped(tmp_path_factory):
    return aoti(SHAPES, path=tmp_path_factory.mktemp("shipped") / "net.pt2")(Net(), EXAMPLE)


def expected(image):
    return Net()(image, torch.zeros(len(image), 2), 2.0).image


def test_stand_in_matches_eager_across_the_dynamic_range(shipped):
    assert isinstance(shipped, Net)
    assert shipped.label == "net"
    for batch in (2, 8):
        image, tally = call(batch)
        torch.testing.assert_close(shipped(image, tally, gain=2.0).image, expected(image))


def test_arguments_may_come_by_position_or_name(shipped):
    image, tally = call()
    torch.testing.assert_close(shipped(image, tally, 2.0).image, shipped(gain=2.0, tally=tally, image=image).image)


@pytest.mark.parametrize(
    "restride",
    [
        lambda x: x.contiguous(memory_format=torch.channels_last),
        lambda x: x[:1].expand_as(x),
        lambda x: x.repeat(1, 1, 1, 2)[..., ::2],
    ],
)
def test_other_strides_are_converted(shipped, restride):
    image, tally = call()
    image = restride(image)
    torch.testing.assert_close(shipped(image, tally, gain=2.0).image, expected(image))


def test_a_write_reaches_an_argument_that_was_converted(shipped):
    tally = torch.zeros(2, 4).T
    shipped(call()[0], tally, gain=2.0)
    assert tally.tolist() == [[1, 0]] * 4


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda i, t: (i.double(), t, 2.0), "image has dtype torch.float64"),
        (lambda i, t: (i[0], t, 2.0), "image has rank 3"),
        (lambda i, t: (i[..., :5], t, 2.0), "axis 3 must be 6"),
        (lambda i, t: (i.to("meta"), t, 2.0), "image has device meta"),
        (lambda i, t: (*call(10), 2.0), "from 2 to 8"),
        (lambda i, t: (*call(3), 2.0), "in steps of 2"),
        (lambda i, t: (i, t[:2], 2.0), "to go with axis 0 of image"),
        (lambda i, t: (i, t, 3.0), "gain is 3.0, but the value 2.0 is baked in"),
        (lambda i, t: (i, t), "gain is missing"),
        (lambda i, t: (i, None, 2.0), "tally is a NoneType"),
        (lambda i, t: (i, i[:, 0, 0, :2], 2.0), "tally is written to, and must not share memory with image"),
    ],
)
def test_what_would_be_misread_is_refused_by_name(shipped, change, message):
    with pytest.raises(ContractError, match=message):
        shipped(*change(*call()))


def test_handle_loads_lazily_once_and_serves_threads(shipped):
    handles = [Package(shipped.forward.path) for _ in range(2)]
    assert not any(handle.loaded for handle in handles)
    calls = [call() for _ in range(16)]
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda i: handles[i % 2](*calls[i], gain=2.0), range(16)))
    for (image, _), result in zip(calls, results, strict=True):
        torch.testing.assert_close(result.image, expected(image))
    assert handles[0]._runners[-1] is handles[1]._runners[-1]


def test_a_pickle_is_small_and_names_the_public_class(shipped):
    assert len(pickle.dumps(shipped)) < 5000
    assert shipped.unused.numel() == 100_000
    assert pickle.dumps(shipped.forward, 0).startswith(b"ctorchqual\nPackage\n")


def test_a_deep_copy_has_weights_of_its_own_and_still_pickles_small(shipped):
    twin, (image, tally) = copy.deepcopy(shipped), call()
    assert torch.equal(twin.unused, shipped.unused)
    assert twin.unused.data_ptr() != shipped.unused.data_ptr()
    torch.testing.assert_close(twin(image, tally, gain=2.0).image, expected(image))
    twin.label = "twin"
    assert pickle.loads(pickle.dumps(twin)).label == "twin"
    assert len(pickle.dumps(twin)) < 5000


def test_another_process_loads_a_pickle_without_a_compiler_and_a_kill_leaves_no_files(shipped, tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    script = """
import os, pickle, sys, torch, torch._inductor.cpu_vec_isa
started = []
sys.addaudithook(lambda event, args: started.append(args[1]) if event == "subprocess.Popen" else None)
model = pickle.load(sys.stdin.buffer)
model.forward.load()
assert not started, started
print(model(torch.ones(2, 3, 5, 6), torch.zeros(2, 2), gain=2.0).image.sum().item())
print(next(line.split()[5] for line in open("/proc/self/maps") if "aotinductor" in line), flush=True)
os._exit(0)
"""
    paths = f"import sys; sys.path[:] = {sys.path!r}"
    done = subprocess.run([sys.executable, "-c", paths + script], input=pickle.dumps(shipped), capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    total, library = done.stdout.decode().split()
    assert float(total) == 720
    assert not [file for file in Path(library).parents[4].rglob("*") if file.is_file()]


def stack_flags(elf):
    (table,) = struct.unpack_from("<Q", elf, 0x20)
    size, count = struct.unpack_from("<HH", elf, 0x36)
    headers = dict(struct.unpack_from("<II", elf, table + size * index) for index in range(count))
    return headers[PT_GNU_STACK]


def test_library_needs_no_executable_stack(shipped):
    with zipfile.ZipFile(shipped.forward.path) as archive:
        (library,) = (archive.read(name) for name in archive.namelist() if name.endswith(".so"))
    assert not stack_flags(library) & PF_X


def test_a_planted_executable_stack_is_cleared(tmp_path):
    library = tmp_path / "planted.so"
    subprocess.run(["g++", "-shared", "-z", "execstack", "-xc++", "-", "-o", library], input=b"int x;", check=True)
    assert stack_flags(library.read_bytes()) & PF_X
    clear_executable_stack(library)
    assert not stack_flags(library.read_bytes()) & PF_X


def key_of(model):
    return package_key(*export_program(model, EXAMPLE, SHAPES), {}, EXAMPLE.device)


def test_a_package_is_reused_only_for_the_same_weights(shipped):
    cached = build_package(Net(), EXAMPLE, SHAPES)
    assert cached.read_bytes() == shipped.forward.path.read_bytes()
    changed = Net()
    changed.scale.data[0] = 7
    assert key_of(Net()).startswith(cached.stem)
    assert not key_of(changed).startswith(cached.stem)


def test_the_key_tells_two_cpus_with_avx512_apart(tmp_path, monkeypatch):
    exported, keys = export_program(nn.ReLU(), Example((torch.ones(2),)), None), []
    monkeypatch.setattr(recipe, "CPU_INFO", tmp_path / "cpuinfo")
    for speed, flags in ((2100, "avx512f avx512_vnni"), (3400, "avx512f avx512_vnni"), (2100, "avx512f")):
        recipe.CPU_INFO.write_text(f"cpu MHz\t: {speed}\nflags\t: sse {flags}\n")
        keys.append(package_key(*exported, {}, torch.device("cpu")))
    assert keys[0] == keys[1] != keys[2]


def test_a_qualification_leaves_the_shipped_file_alone_until_it_is_shipped(shipped, tmp_path):
    path, store = tmp_path / "service.pt2", Store(tmp_path)
    path.write_bytes(b"in production")
    built = aoti(SHAPES, path=path)(Net(), dataclasses.replace(EXAMPLE, store=store)).forward.path
    assert (path.read_bytes(), store.shipments()) == (b"in production", {path: built})
    assert ship(built, path).read_bytes() == built.read_bytes()
    with pytest.raises(DeclarationError, match="is a folder"):
        ship(built, tmp_path)


def test_a_package_that_writes_to_no_buffer_has_no_state(shipped):
    assert shipped.forward.state() == {}


@pytest.mark.parametrize("member", [".so", "torchqual.json", "wrapper_metadata.json"])
def test_one_changed_bit_is_refused(shipped, tmp_path, member):
    data = bytearray(shipped.forward.path.read_bytes())
    with zipfile.ZipFile(shipped.forward.path) as archive:
        content = archive.read(next(name for name in archive.namelist() if name.endswith(member)))
    data[data.index(content) + len(content) // 2] ^= 1
    (tmp_path / "damaged.pt2").write_bytes(data)
    with pytest.raises(PackageError, match="not a whole"):
        Package(tmp_path / "damaged.pt2")


def redescribed(package, folder, change):
    """A copy of the package with `change(description)` applied, or with no description if `change` is None."""
    with zipfile.ZipFile(package.path) as source, zipfile.ZipFile(folder / "other.pt2", "w") as archive:
        for name in source.namelist():
            if not name.endswith(DESCRIPTION):
                archive.writestr(name, source.read(name))
            elif change:
                change(description := json.loads(source.read(name)))
                archive.writestr(name, json.dumps(description))
    return folder / "other.pt2"


@pytest.mark.parametrize(
    ("contract", "error"),
    [
        ({"format": 3, "inputs": "of another shape"}, ContractError),
        ({"inputs": []}, PackageError),
        ({"conditions": ["__import__('math').pi > 3"]}, PackageError),
        ({"conditions": ["unknown > 3"]}, PackageError),
        ({"conditions": ["1 +"]}, PackageError),
    ],
)
def test_a_description_that_is_not_understood_is_refused(shipped, tmp_path, contract, error):
    path = redescribed(shipped.forward, tmp_path, lambda description: description["contract"].update(contract))
    with pytest.raises(error):
        Package(path)


@pytest.mark.parametrize("change", [None, lambda description: description.pop("written")], ids=["foreign", "older"])
def test_a_package_that_does_not_say_what_it_writes_to_is_not_shared(shipped, tmp_path, change):
    path, (image, tally) = redescribed(shipped.forward, tmp_path, change), call()
    handles = [Package(path), Package(path)]
    for handle in handles:
        torch.testing.assert_close(handle(image, tally, gain=2.0).image, expected(image))
    assert handles[0].state() is None
    assert handles[0]._runners[-1] is not handles[1]._runners[-1]


def test_a_bad_file_names_its_cause(shipped, tmp_path):
    with pytest.raises(PackageError, match="does not exist"):
        package(tmp_path / "absent.pt2")(Net(), EXAMPLE)
    (tmp_path / "cut.pt2").write_bytes(shipped.forward.path.read_bytes()[:5000])
    with pytest.raises(PackageError, match="not a whole"):
        Package(tmp_path / "cut.pt2")
    torch.export.save(torch.export.export(nn.ReLU(), (torch.ones(2),)), tmp_path / "exported.pt2")
    with pytest.raises(PackageError, match="holds no AOTInductor code"):
        Package(tmp_path / "exported.pt2")


def test_capture_takes_the_pipelines_first_call_without_running_it():
    tally = torch.zeros(4, 2)
    example = capture(Net(), lambda model: model(torch.ones(4, 3, 5, 6) * 3, tally, gain=5.0))
    assert example.args[0].unique().tolist() == [3]
    assert example.kwargs == {"gain": 5.0}
    assert not tally.any()
    with pytest.raises(DeclarationError, match="never called"):
        capture(Net(), lambda model: None)


def test_loading_warns_of_another_cpu(shipped, tmp_path, caplog):
    Package(relabelled(shipped.forward, tmp_path, AOTI_CPU_ISA="AVX4096")).load()
    assert ("compiled for a CPU with avx4096" in caplog.text) == (platform.machine() == "x86_64")


def test_a_package_with_a_tensor_subclass_of_the_users_is_never_reused():
    model, example = nn.Linear(4, 4, bias=False), Example((torch.ones(2, 4),))
    model.weight = nn.Parameter(Scaled(torch.ones(4, 4)), requires_grad=False)
    assert len({package_key(*export_program(model, example, None), {}, example.device) for _ in range(2)}) == 2


def test_a_language_model_that_returns_its_cache_is_told_what_to_pass():
    from transformers import GPT2Config, GPT2Model

    model = GPT2Model(GPT2Config(vocab_size=8, n_embd=8, n_layer=1, n_head=1)).eval()
    tokens = (torch.ones(1, 4, dtype=torch.int64),)
    with pytest.raises(Exception, match="cannot return a DynamicCache; call the model with use_cache=False"):
        export_program(model, Example(tokens), None)
    program, _ = export_program(model, Example(tokens, {"use_cache": False}), None)
    assert program.graph_signature.user_outputs
