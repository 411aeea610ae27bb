"""One package with what services bring: token ids, state, autocast, and sizes that export only assumed."""

import copy
import gc
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.export import Dim

from torchqual import ContractError, Example, Package, PackageError, aoti, package
from torchqual.recipes.cpu_kernels import raising_safely
from torchqual.recipes.packages.aoti import export_program

pytestmark = pytest.mark.xdist_group("serving")

# Whatever the machine, the kernels then run in OpenMP's parallel loops.
PARALLEL = {"cpp.threads": 2, "cpp.min_chunk_size": 1}


class Service(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.words, self.conv, self.norm = nn.Embedding(10, 8), nn.Conv1d(8, 8, 3), nn.BatchNorm1d(8)
        self.register_buffer("steps", torch.zeros(1))  # stock AOTInductor takes one element for a constant
        self.requires_grad_(False)

    def forward(self, ids):
        if ids.shape[1] % 2:
            ids = ids[:, 1:]
        hidden = self.norm(self.conv(self.words(ids).mT))
        self.steps += 1
        return hidden * self.steps


def ids(length=8):
    return torch.arange(2 * length).view(2, length) % 10


@pytest.fixture(scope="module")
def path():
    return aoti({"ids": {1: Dim.AUTO}}, PARALLEL)(Service(), Example((ids(),))).forward.path


def test_a_size_that_breaks_what_export_assumed_is_refused(path):
    torch.testing.assert_close(Package(path)(ids(12)), Service()(ids(12)))
    with pytest.raises(ContractError, match=r"ids\.shape\[1\] is 9"):
        Package(path)(ids(9))


def test_a_contract_with_conditions_has_a_format_that_the_first_release_refuses(path):
    assert Package(path).contract.format == 2
    _, plain = export_program(nn.Conv1d(2, 2, 3), Example((torch.ones(1, 2, 8),)), ({2: Dim("length", min=4)},))
    assert (plain.contract.format, plain.contract.conditions) == (1, ())


@pytest.mark.parametrize(
    "holds",
    [
        lambda rows, columns: rows % 4 == 0,
        lambda rows, columns: rows > columns,
        lambda rows, columns: rows != columns,
        lambda rows, columns: rows * columns < 60,
        lambda rows, columns: rows // 3 == columns // 3,
        lambda rows, columns: torch.sym_max(rows, columns) < 9,
        lambda rows, columns: torch.sym_int(rows * 0.75) >= columns,
        lambda rows, columns: torch.sym_sqrt(rows * columns) < 7.5,
        lambda rows, columns: (rows < 5) | (columns > 5),
    ],
)
def test_exactly_the_sizes_that_take_the_exported_branch_are_admitted(holds):
    def branching(x):
        return x + 1 if holds(*x.shape) else x - 1

    _, description = export_program(branching, Example((torch.ones(8, 6),)), ({0: Dim.AUTO, 1: Dim.AUTO},))

    def admits(shape):
        try:
            return bool(description.contract.admit((torch.ones(shape),), {}))
        except ContractError:
            return False

    shapes = [(rows, columns) for rows in range(2, 13) for columns in range(2, 13)]
    assert [shape for shape in shapes if admits(shape)] == [shape for shape in shapes if holds(*shape)]


def test_the_state_follows_eagers_buffers(path):
    package, eager = Package(path), Service()
    for _ in range(3):
        torch.testing.assert_close(package.state(), dict(eager.named_buffers()))
        torch.testing.assert_close(package(ids()), eager(ids()))
    package.state()["steps"].zero_()
    assert package.state()["steps"].eq(3).all()


def test_a_batch_norm_in_inference_is_no_state():
    _, description = export_program(Service().eval(), Example((ids(),)), None)
    assert list(description.written.values()) == ["steps"]


def test_each_handle_and_each_deep_copy_has_its_own_state(path):
    first, second = Package(path), Package(path)
    once = first(ids())
    twin = copy.deepcopy(first)
    torch.testing.assert_close(second(ids()), once)
    torch.testing.assert_close(twin(ids()), 2 * once)
    torch.testing.assert_close(twin(ids()), 3 * once)
    assert [each.state()["steps"][0].item() for each in (first, second, twin)] == [1, 1, 3]


def test_the_state_outlives_unloading(path):
    package = Package(path)
    once = package(ids())
    package.unload()
    assert not package.loaded
    torch.testing.assert_close(package(ids()), 2 * once)


@pytest.mark.internals
def test_a_handle_that_is_dropped_or_unloaded_leaves_no_library_behind(path):
    def libraries():
        gc.collect()
        return {line.split(maxsplit=5)[-1] for line in Path("/proc/self/maps").open() if "wrapper.so" in line}

    handle = Package(path)
    handle(ids())  # the C library pins the first of all packages
    before = libraries()
    for _ in range(3):
        Package(path)(ids())
        handle.unload()
        handle(ids())
    assert len(libraries()) <= len(before) + 1


def test_a_file_that_changed_under_a_handle_is_no_fault_of_the_call(path, tmp_path):
    for change in (Path.touch, Path.unlink):
        handle = Package(shutil.copy2(path, tmp_path / "live.pt2"))
        change(handle.path)
        with pytest.raises(PackageError, match=r"live\.pt2"):
            handle(ids())


def test_a_list_in_place_of_a_tensor_gets_a_short_error(path):
    with pytest.raises(ContractError) as raised:
        Package(path)(ids(1000).tolist())
    assert len(str(raised.value)) < 500


def test_a_stand_in_refuses_weights_that_its_package_would_ignore(path):
    model = Service()
    served = package(path)(model, Example((ids(),)))
    hollow = pickle.loads(pickle.dumps(served))
    for stand_in in (served, copy.deepcopy(served), hollow):
        with pytest.raises(PackageError):
            stand_in.load_state_dict(model.state_dict())
    with pytest.raises(PackageError):
        hollow.state_dict()
    model.load_state_dict(served.state_dict())


def test_autocast_around_a_call_changes_nothing(path):
    with torch.autocast("cpu", torch.bfloat16):
        found = Package(path)(ids())
        assert torch.is_autocast_enabled("cpu")
    torch.testing.assert_close(found, Service()(ids()))


def test_a_token_id_out_of_range_raises_and_the_service_goes_on(path):
    script = """
import pickle, sys, torch
from torchqual import Example, inductor
package, ids, options = pickle.load(sys.stdin.buffer)
compiled = inductor(options=options)(torch.nn.Embedding(10, 8).requires_grad_(False), Example())
for model in (package, compiled):
    try:
        model(ids + 1)
    except RuntimeError:
        print("raised", model(ids).isfinite().all().item())
"""
    script = f"import sys; sys.path[:] = {sys.path!r}" + script
    given = pickle.dumps((Package(path), ids(), PARALLEL))
    done = subprocess.run([sys.executable, "-c", script], input=given, capture_output=True)
    assert (done.returncode, done.stdout.decode().splitlines()) == (0, ["raised True"] * 2), done.stderr.decode()


@pytest.mark.skipif(torch.__version__ < "2.13", reason="this Inductor counts a negative id from the end")
def test_a_negative_token_id_raises(path):
    with pytest.raises(RuntimeError):
        Package(path)(ids() - 1)


def test_every_form_of_parallel_region_lets_its_exception_out(tmp_path):
    source = r"""
#include <stdexcept>
int fail_at(int place) {
    #pragma omp parallel num_threads(2)
    {
        #pragma omp for collapse(2)
        for(int x0=0; x0<4; x0++)
        {
            for(int x1=0; x1<4; x1++)
            {
                if (place == 0 && x0 == 3) throw std::runtime_error("a brace } in a message");
            }
        }
        #pragma omp single
        {
            if (place == 1) throw std::runtime_error("");  // and { in a comment
        }
    }
    #pragma omp parallel for num_threads(2)
    for (int x0 = 0; x0 < 4; ++x0) {
        if (place == 2) throw std::runtime_error("");
    }
    #pragma omp parallel num_threads(2)
    {
        if (place == 3) throw std::runtime_error("");
    }
    return 0;
}
int main() {
    int caught = 0;
    for (int place = 0; place < 5; place++) try { fail_at(place); } catch (std::runtime_error&) { caught++; }
    return caught;
}
"""
    command = ["g++", "-fopenmp", "-xc++", "-", "-o", tmp_path / "kernel"]
    subprocess.run(command, input=raising_safely(source), text=True, check=True)
    assert subprocess.run(tmp_path / "kernel").returncode == 4
    harmless = source.replace("throw", "(void)")
    assert raising_safely(harmless) == harmless
