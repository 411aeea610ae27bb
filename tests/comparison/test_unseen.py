"""Whatever a result holds is opened and compared. What cannot be opened is never equal."""

import array
import collections
import concurrent.futures
import dataclasses
import datetime
import decimal
import enum
import functools
import io
import itertools
import logging
import pathlib
import pickle
import random
import re
import threading
import types

import numpy as np
import pytest
import torch
from PIL import Image
from subclass_toy import Scaled
from torch import nn
from trials import declare, judged, planted, traced

from torchqual import compare
from torchqual._util.hashing import hash_tree
from torchqual._util.tree import drained, flatten, snapshot
from torchqual._util.tree.results import MOST_ITEMS
from torchqual.findings import Kind

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # torch calls several kinds of tensor prototypes

X = torch.linspace(0.5, 2, 2000).view(40, 50)
# In the middle, where the repr of a tensor or an array leaves it out.
WRONG = X.index_put((torch.tensor(20), torch.tensor(25)), torch.tensor(0.1))


class Slotted:
    __slots__ = ("__private", "inherited", "unset")

    def __init__(self, inherited=None, private=None):
        self.inherited, self.__private = inherited, private


class Heir(Slotted):
    __slots__ = "own"


@dataclasses.dataclass(frozen=True)
class Record:
    value: object = None


class Tagged(torch.Tensor):
    pass


class Stream:
    def __init__(self, values):
        self.rows = iter(values)

    def __iter__(self):
        return self

    def __next__(self):
        return next(self.rows)

    def first(self):
        return next(self)


def with_extra(base, *args):
    cls = type("Extended", (base,), {})

    def make(y):
        value = cls(*args)
        object.__setattr__(value, "extra", y)
        return value

    return make


def annotated(y):
    tensor = X.clone()
    tensor.aux = y
    return tensor


def linear(y):
    layer = nn.Linear(50, 40, bias=False)
    layer.weight = nn.Parameter(y)
    return nn.Sequential(layer, nn.ReLU())


def object_array(y):
    values = np.empty(2, object)
    values[0], values[1] = y, "label"
    return values


def returning(y):
    yield 0
    return y


def overwriting(y):
    buffer = y.clone()
    yield buffer
    yield buffer.zero_()


def future(y):
    promise = concurrent.futures.Future()
    promise.set_result(y)
    return promise


def pixels(y):
    return (y * 100).byte().numpy()


def with_palette(y):
    image = Image.new("P", (4, 4))
    image.putpalette(pixels(y)[20, :48].tobytes())
    return image


HOLDERS = {
    "generator": lambda y: (row for row in y),
    "generator in an object": lambda y: Record({"rows": (row for row in y)}),
    "generator of generators": lambda y: ((part for part in row.split(25)) for row in y),
    "generator's return value": returning,
    "generator that reuses a buffer": overwriting,
    "map": lambda y: map(torch.neg, y),
    "zip": lambda y: zip(y, itertools.count()),
    "groupby": lambda y: itertools.groupby(y, len),
    "iterator class": Stream,
    "future": future,
    "inherited slot": Heir,
    "private slot": lambda y: Heir(private=y),
    "dict's attribute": with_extra(dict, {"a": 1}),
    "list's attribute": with_extra(list, [1]),
    "tuple's attribute": with_extra(tuple, [1]),
    "str's attribute": with_extra(str, "text"),
    "dataclass's attribute": with_extra(Record),
    "UserDict's attribute": with_extra(collections.UserDict, {"a": 1}),
    "tensor's attribute": annotated,
    "set": lambda y: {y, X + 1, X + 2},
    "dict's key": lambda y: {y: 1},
    "dict's keys": lambda y: {y: 1}.keys(),
    "mapping proxy": lambda y: types.MappingProxyType({"y": y}),
    "closure": lambda y: lambda: y,
    "default": lambda y: lambda value=y: value,
    "partial": lambda y: functools.partial(torch.add, y),
    "method": lambda y: Stream(y).first,
    "tensor's method": lambda y: y.add,
    "module": linear,
    "exception": ValueError,
    "object array": object_array,
    "structured array": lambda y: np.rec.fromarrays([y.numpy()], names="y"),
    "array's mask": lambda y: np.ma.masked_array(X.numpy(), (y < 0.2).numpy()),
    "array.array": lambda y: array.array("f", y.view(-1).tolist()),
    "bytearray": lambda y: bytearray(pixels(y)),
    "memoryview": lambda y: memoryview(pixels(y)),
    "BytesIO": lambda y: io.BytesIO(pixels(y).tobytes()),
    "storage": lambda y: y.untyped_storage(),
    "image": lambda y: Image.fromarray(pixels(y)),
    "image's palette": with_palette,
    "sparse": torch.Tensor.to_sparse,
    "sparse rows": torch.Tensor.to_sparse_csr,
    "vast sparse": lambda y: torch.sparse_coo_tensor(torch.arange(2000).expand(2, -1), y.view(-1), (10**6, 10**6)),
    "mkldnn": torch.Tensor.to_mkldnn,
    "nested": lambda y: torch.nested.nested_tensor([y[:3], y[3:]]),
    "jagged": lambda y: torch.nested.nested_tensor([y[:3], y[3:]], layout=torch.jagged),
    "quantised": lambda y: torch.quantize_per_tensor(y, 0.05, 0, torch.qint8),
    "quantised's scale": lambda y: torch.quantize_per_tensor(X * 0, float(y.min()), 0, torch.qint8),
    "quantised by channel": lambda y: torch.quantize_per_channel(y, X[:, 0] / 50, X[:, 0].long(), 0, torch.qint8),
    "subclass": lambda y: y.as_subclass(Tagged),
    "wrapper subclass": Scaled,
    "masked tensor": lambda y: torch.masked.masked_tensor(X, y > 0.2),
    "distribution": lambda y: torch.distributions.LogNormal(y, X),
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_a_wrong_value_is_found_in(holder):
    def recorded(y):
        """As a recording keeps it, in another process."""
        return pickle.loads(pickle.dumps(snapshot(drained(HOLDERS[holder](y)))))

    assert compare(recorded(X.clone()), recorded(X)).passed
    assert {each.kind for each in compare(recorded(WRONG), recorded(X)).mismatches} == {Kind.VALUES}
    assert {each.kind for each in compare(HOLDERS[holder](WRONG), HOLDERS[holder](X)).mismatches} == {Kind.VALUES}


@pytest.mark.parametrize(
    ("candidate", "eager"),
    [
        (X, X.to_sparse()),
        (X, X.as_subclass(Tagged)),
        (nn.Tanh(), nn.ReLU()),
        (lambda x: x + 1, lambda x: x - 1),
        (torch.relu, torch.tanh),
        (iter([X]), iter([X, X])),
    ],
    ids=["layout", "subclass", "module", "lambda", "built-in", "length"],
)
def test_equal_numbers_in_another_kind_of_thing_differ(candidate, eager):
    assert {each.kind for each in compare(candidate, eager).mismatches} == {Kind.STRUCTURE}


def test_the_zeros_that_pad_a_nested_tensor_hide_no_missing_row():
    short, long = (torch.nested.nested_tensor([X, torch.zeros(rows, 50)]) for rows in (1, 2))
    assert not compare(short, long).passed


async def later():
    yield X


def used_up():
    rows = (row for row in X)
    list(rows)
    return rows


SEALED = {
    "meta tensor": lambda: X.to("meta"),
    "asynchronous generator": later,
    "used-up generator": used_up,
    "object written in C": torch.futures.Future,
    "buffered file": lambda: io.BufferedReader(io.BytesIO(b"1")),
}


@pytest.mark.parametrize("value", SEALED)
def test_what_cannot_be_opened_is_unseen_in_a_result_and_unchanged_as_an_argument(value):
    one, other = (X, SEALED[value]()), (X, SEALED[value]())
    assert flatten(one[1]) == flatten(other[1])
    assert hash_tree(one) == hash_tree(other)
    (mismatch,) = compare(one, other).mismatches
    assert (mismatch.kind, mismatch.path) == (Kind.UNSEEN, "output[1]")


def test_an_endless_iterator_is_compared_up_to_a_limit():
    (rest,) = compare(itertools.repeat(1), itertools.repeat(1)).mismatches
    assert (rest.kind, rest.path) == (Kind.UNSEEN, "output[rest]")
    assert compare(iter(range(MOST_ITEMS)), iter(range(MOST_ITEMS))).passed


def test_an_iterator_is_drained_once_and_an_argument_never():
    rows = iter(X)
    flatten(rows), hash_tree(rows)
    leaves = flatten(drained(drained((rows, rows))))
    assert len(leaves.tensors()) == 2 * len(X)


class Colour(enum.Enum):
    RED = 1


def ordinary_values():
    return [
        *(torch.float16, torch.device("cpu"), torch.strided, torch.Size([2, 3]), X.max(0), torch.finfo(X.dtype)),
        *(Colour.RED, Record, np.dtype("f4"), np.array(["a", "b"]), np.str_("a"), slice(1, 2), range(3), ..., object()),
        *(pixels, len, torch.relu, nn.functional.gelu, np.sin, torch.ops.aten.add, torch.Tensor.add, torch),
        *(pathlib.Path("a"), datetime.date(2020, 1, 1), decimal.Decimal(1), re.compile("a"), {1, "a"}, [2**70]),
        *(collections.Counter("aab"), collections.defaultdict(list), types.SimpleNamespace(x=X), X[:0]),
        *(
            random.Random(),
            np.random.default_rng(),
            torch.Generator().manual_seed(random.SystemRandom().getrandbits(9)),
        ),
        *(threading.Lock(), logging.getLogger("a"), torch.distributions.Categorical(X)),
        torch.distributions.TransformedDistribution(
            torch.distributions.Normal(X, X), [torch.distributions.TanhTransform().inv]
        ),
    ]


def test_ordinary_values_raise_no_alarm():
    assert compare(ordinary_values(), ordinary_values()).mismatches == ()


def test_a_compiled_wrapper_equals_the_module_that_it_wraps():
    assert compare(traced(linear(X)), linear(X)).passed


def test_hugging_face_outputs_and_caches():
    from transformers import DynamicCache, EncoderDecoderCache
    from transformers.modeling_outputs import Seq2SeqLMOutput

    def output(y):
        cache = EncoderDecoderCache(DynamicCache(), DynamicCache())
        cache.cross_attention_cache.update(X[None, None], y[None, None], 0)
        return Seq2SeqLMOutput(logits=X, past_key_values=cache)

    assert compare(output(X), output(X)).passed
    (mismatch,) = compare(output(WRONG), output(X)).mismatches
    assert mismatch.path.endswith(".cross_attention_cache.layers[0].values")


@pytest.mark.parametrize(
    "run",
    [
        lambda self, model, x: (model(part) for part in x.split(4)),
        lambda self, model, x: functools.partial(torch.add, model(x)),
        lambda self, model, x: torch.quantize_per_tensor(model(x), 0.05, 0, torch.qint8),
    ],
    ids=["a generator that runs the model", "partial", "quantised"],
)
def test_a_qualification_opens_its_results(run):
    kind = declare(run=run)
    assert not judged(kind, traced).findings
    findings = judged(kind, planted(lambda f, x: f(x) + 1)).findings
    assert {(each.check, each.kind) for each in findings} == {("error", Kind.VALUES)}
