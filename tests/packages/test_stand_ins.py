"""What `inductor()` returns, as services treat it: copied, and called from threads."""

import copy
import inspect
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from torchqual import Example, inductor
from torchqual.recipes.stand_ins.lending import lending_stand_in

X = torch.ones(2, 4)


class Gain(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.requires_grad_(False)
        self.gain, self.calls = 1.0, 0

    def forward(self, x, inside=None):
        self.calls += 1
        if inside:
            inside(self)
        return super().forward(x) * self.gain


def uncompiled(model):
    return lending_stand_in(model, "forward", lambda method: method)


class Paused:
    """A call on another thread, which stays inside the model until `finish`."""

    def __init__(self, model, **writes):
        self.entered, self.go_on = threading.Event(), threading.Event()

        def inside(original):
            self.entered.set()
            assert self.go_on.wait(30)
            vars(original).update(writes)

        self.result = ThreadPoolExecutor(1).submit(model, X, inside)
        assert self.entered.wait(30)

    def finish(self):
        self.go_on.set()
        return self.result.result()


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
@pytest.mark.parametrize("target", ["forward", "part"])
def test_a_copy_uses_its_own_weights_and_attributes(target, duplicate):
    part = Gain()
    served = inductor(backend="eager")(
        part if target == "forward" else SimpleNamespace(part=part), Example(target=target)
    )
    served, twin = (getattr(each, "part", each) for each in (served, duplicate(served)))
    wanted = served(X)
    for weight in twin.parameters():
        weight.mul_(2)
    twin.gain = 3.0
    torch.testing.assert_close(twin(X), 6 * wanted)
    torch.testing.assert_close(served(X), wanted)
    assert (part.calls, served.calls, twin.calls) == (0, 2, 1)
    assert inspect.signature(twin.forward) == inspect.signature(part.forward)


def test_a_copy_of_a_submodule_leaves_the_pipeline_around_it_alone():
    served = inductor(backend="eager")(SimpleNamespace(part=Gain(), lock=threading.Lock()), Example(target="part"))
    torch.testing.assert_close(copy.deepcopy(served.part)(X), served.part(X))


def test_what_is_set_or_deleted_during_a_call_stays_so():
    served = uncompiled(Gain())
    served.stale = True
    call = Paused(served)
    served.version, served.gain, served.calls = 2, 0.0, 100
    del served.stale
    assert not served(X).any()
    call.finish()
    assert (served.version, served.gain, served.calls, hasattr(served, "stale")) == (2, 0.0, 101, False)


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_overlapping_calls_keep_each_others_writes_and_leave_the_original_as_it_was(order):
    original = Gain()
    before, served = dict(vars(original)), uncompiled(original)
    calls = [Paused(served, first=1), Paused(served, second=2)]
    for index in order:
        calls[index].finish()
    assert (served.calls, served.first, served.second) == (2, 1, 2)
    assert {name: id(value) for name, value in vars(original).items()} == {
        name: id(each) for name, each in before.items()
    }


def test_two_stand_ins_of_one_model_keep_their_attributes_apart():
    original = Gain()
    loud, silent = uncompiled(original), uncompiled(original)
    silent.gain = 0.0
    call = Paused(loud)
    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(silent, X)
        assert call.finish().any()
        assert not other.result().any()
    assert loud(X, lambda _: silent(X)).any()
    assert (original.calls, loud.calls, silent.calls) == (0, 2, 2)


def test_a_call_that_raises_gives_the_attributes_back():
    original = Gain()
    served = uncompiled(original)
    with pytest.raises(ZeroDivisionError):
        served(X, lambda _: 1 / 0)
    assert (original.calls, served.calls) == (0, 1)
