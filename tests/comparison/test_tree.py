"""Reading, copying and changing a tree all enter the same things."""

import collections
import dataclasses
import types
from itertools import combinations

import pytest
import torch
from torch import nn

from torchqual._util.tree import clone, flatten, map_tensors, replace_tensors, tensors_in
from torchqual._util.tree.tensors import overlap, overlapping_pairs

Pair = collections.namedtuple("Pair", "first second")


class Base:
    __slots__ = ("value",)


class Cache(Base):
    def __init__(self, value):
        self.value, self.layers = value, [{"keys": value + 0}]


class Ring:
    def __init__(self, value):
        self.value, self.next = value, self


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    value: object


class Labelled(tuple):
    def __new__(cls, value, label):
        labelled = super().__new__(cls, [value])
        labelled.label = label
        return labelled


MUTABLE = {
    "list": lambda x: [x, 1],
    "deque": lambda x: collections.deque([x]),
    "ordered dict": lambda x: collections.OrderedDict(a=x),
    "UserDict": lambda x: collections.UserDict(a=x),
    "namespace": lambda x: types.SimpleNamespace(a=x),
    "cache": Cache,
    "ring": Ring,
    "frozen dataclass": Frozen,
}
IMMUTABLE = {
    "named tuple": lambda x: Pair(x, None),
    "tuple with an attribute": lambda x: Labelled(x, x + 0),
    "torch's named tuple": lambda x: torch.return_types.max((x, x + 0)),
    "frozenset": lambda x: frozenset([x]),
    "mapping proxy": lambda x: types.MappingProxyType({"a": x}),
}


def values(tree):
    return {path: tensor.item() for path, tensor in tensors_in(tree).items()}


@pytest.mark.parametrize("holder", MUTABLE | IMMUTABLE)
def test_mapping_reaches_every_tensor_and_leaves_the_tree_alone(holder):
    tree = (MUTABLE | IMMUTABLE)[holder](torch.ones(1))
    before = values(tree)
    assert before
    assert list(flatten(tree, "").tensors()) == list(before)
    mapped = map_tensors(torch.neg, tree)
    assert type(mapped) is type(tree)
    assert {values(mapped)[path] for path in before} == {-1}
    assert values(tree) == before
    assert map_tensors(lambda tensor: tensor, tree) is tree


@pytest.mark.parametrize("holder", MUTABLE)
def test_replacing_is_seen_by_whoever_holds_the_tree(holder):
    tree = MUTABLE[holder](torch.ones(1))
    assert replace_tensors(torch.neg, (tree, tree)) == (tree, tree)
    assert set(values(tree).values()) == {-1}


def test_the_weights_of_a_module_among_the_arguments_are_left_alone():
    layer = nn.Linear(2, 2)
    assert not tensors_in([layer, layer.forward])
    assert map_tensors(torch.neg, [layer])[0] is clone([layer])[0] is layer


def test_a_clone_keeps_shared_storage_and_conjugates():
    whole = torch.randn(4, dtype=torch.complex64)
    first, part, conjugate = clone((whole, whole[1:], whole.conj()))
    assert part.data_ptr() == first[1:].data_ptr() != whole[1:].data_ptr()
    assert torch.equal(conjugate, whole.conj())


def test_the_sweep_over_addresses_finds_each_overlapping_pair():
    whole, generator = torch.arange(200.0), torch.Generator().manual_seed(0)
    spans = torch.randint(100, (30, 2), generator=generator).tolist()
    views = {f"{index:02}": whole[start : start + length // 8] for index, (start, length) in enumerate(spans)}
    expected = [(one, other) for one, other in combinations(views, 2) if overlap(views[one], views[other])]
    assert overlapping_pairs(views) == expected != []
