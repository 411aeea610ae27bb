"""Eager under watch, and golden made to choose and to draw as eager did."""

import functools
import os
import sys
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from torchqual._compat.checkpoint import in_backward
from torchqual._compat.tensors import TorchDispatchMode, named_arguments, operator_name, pytree, writes_in_place
from torchqual._util.tree import has_storage, host_copy
from torchqual.record.bits import same_bits, sample_of
from torchqual.record.choices.hints import Hints, fingerprint
from torchqual.record.choices.kinds import Choice, Parameters, Rounding
from torchqual.record.choices.lines import sample_lines
from torchqual.record.choices.operators import CHOOSING, choice_of, parameter_of
from torchqual.record.choices.tally import SAMPLE, Tally
from torchqual.record.choices.trace import Key, Made, Site, Trace

T = TypeVar("T")
MOST_BYTES = 2**30
"""Of one call's trace. Later choices are left alone."""
# Under inference_mode these arrive whole, and hide the operator that chooses or draws.
COMPOSITE = frozenset(
    ("argsort", "to", "type_as", "greater", "greater_equal", "less", "less_equal", "not_equal", "fix", "dropout")
)
_PLUMBING = tuple(
    os.path.join(os.path.dirname(file), "") for file in (torch.__file__, os.path.dirname(os.path.dirname(__file__)))
)


def _site_of(name: str) -> Site | None:
    """None inside a derivative's own formula, where no compiled graph has the same operators."""
    frame: Any = sys._getframe(1)
    while frame and frame.f_code.co_filename.startswith(_PLUMBING):
        if _starts_backward(frame):
            return None
        if frame.f_code.co_name == "forward":  # one of torch's own layers
            break
        frame = frame.f_back
    return frame and Site(name, frame.f_code.co_filename, frame.f_lineno)


def _in_users_derivative() -> bool:
    """As in a surrogate gradient or a hook. The candidate's choices there cannot be read, so golden makes its own."""
    if torch.is_grad_enabled() or not in_backward():  # a checkpoint's second forward pass has gradients on
        return False
    frame: Any = sys._getframe(1)
    while frame and not _starts_backward(frame):
        if frame.f_code.co_name == "forward":
            return False
        frame = frame.f_back
    return True


def _starts_backward(frame: Any) -> bool:
    return frame.f_code is torch.autograd.backward.__code__ or frame.f_code is torch.autograd.grad.__code__


class _Queues(Generic[T]):
    def __init__(self, items: Iterable[tuple[Key, T]]) -> None:
        self.waiting: dict[Key, deque[T]] = defaultdict(deque)
        for key, item in items:
            self.waiting[key].append(item)

    def next(self, key: Key) -> T | None:
        return self.waiting[key].popleft() if self.waiting.get(key) else None


class _Watching(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, in_target: Callable[[], bool]) -> None:
        super().__init__()
        self.in_target = in_target

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, operator_name(func)
        if name in COMPOSITE:
            with self:
                if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                    return result
        chooses, draws = (
            name.removesuffix("_") in CHOOSING,
            bool(name) and torch.Tag.nondeterministic_seeded in func.tags,
        )
        chooses = chooses and (draws or not _in_users_derivative())
        if not (chooses or draws) or not (site := _site_of(name.removesuffix("_"))):
            return func(*args, **kwargs)
        in_place = writes_in_place(func)
        if in_place and not name.endswith("_"):  # into `out`
            return func(*args, **kwargs)
        if draws and (place := parameter_of(func, args)) is not None and self.in_target():
            args = (*args[:place], self._parameters(site, args[place]), *args[place + 1 :])
        given = (args[0].clone(), *args[1:]) if in_place and chooses and not draws else args
        result = self.draw(site, func, args, kwargs) if draws else func(*args, **kwargs)
        if not (chooses and (choice := choice_of(func, given, kwargs, result))):
            return result
        if (chosen := self.choose((site, choice.shape), choice)) is None:
            return result
        return args[0].copy_(choice.result(chosen)) if in_place else choice.result(chosen)

    def _parameters(self, site: Site, own: Tensor) -> Tensor:
        """Those to draw from. A pipeline needs none of this, since it can be given the candidate's results."""
        choice = Parameters(own[tuple(slice(None if stride else 1) for stride in own.stride())])
        chosen = self.choose((site._replace(of_parameters=True), choice.shape), choice)
        return own if chosen is None else choice.result(chosen).expand(own.shape)

    def draw(self, site: Site, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        raise NotImplementedError

    def choose(self, key: Key, choice: Choice) -> Tensor | None:
        """What to choose instead, if anything."""
        raise NotImplementedError


def _draw_key(site: Site, args: Sequence[Any]) -> Key:
    return site, tuple(args[0].shape) if args and isinstance(args[0], Tensor) and has_storage(args[0]) else ()


def _is_inexact(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


@dataclass
class Guide:
    """How one eager call is to follow the candidate."""

    hints: Hints
    sites: Collection[Site]
    """Those that may take a hint."""
    pipeline: Trace | None = None
    """What the pipeline around the target chose when it was given the candidate's results."""
    stepwise: bool = False


class EagerChoices(_Watching):
    def __init__(self, trace: Trace, in_target: Callable[[], bool], guide: Guide | None, *, rounding: bool) -> None:
        """Without `rounding`, that is left alone: a model that quantises its activations has a rule of its own."""
        super().__init__(in_target)
        self.trace, self.guide, self.rounding = trace, guide, rounding
        outside = guide.pipeline.made if guide and guide.pipeline else []
        self.pipeline = _Queues((each.key, each.chosen) for each in outside if not each.in_target)
        self.room = MOST_BYTES

    def draw(self, site: Site, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        result = func(*args, **kwargs)
        if "attention" in site.operator:
            self.trace.attention_drew |= bool(named_arguments(func, args, kwargs).get("dropout_p"))
        elif (
            "rnn" not in site.operator
            and (found := next(filter(_is_inexact, pytree.tree_leaves((result, args))), None)) is not None
        ):
            self.trace.draws.append((_draw_key(site, args), found.dtype))
        return result

    def choose(self, key: Key, choice: Choice) -> Tensor | None:
        if self.room <= 0 or (isinstance(choice, Rounding) and not self.rounding):
            return None
        led = self._led(key, choice)
        other = None if led is None or same_bits(led, choice.chosen) else led
        scores = {family: host_copy(sample_of(each.values, SAMPLE)) for family, each in choice.scores().items()}
        lines = {} if other is None else sample_lines(choice, other)
        own = host_copy(choice.chosen)
        chosen = own if other is None else host_copy(other)
        self.trace.made.append(
            Made(
                key,
                chosen,
                None if other is None else own,
                scores,
                lines,
                choice.eps,
                self.in_target(),
                led is not None,
                fingerprint(choice),
            )
        )
        self.room -= chosen.nbytes + sum(each.nbytes for each in scores.values())
        return other

    def _led(self, key: Key, choice: Choice) -> Tensor | None:
        if self.guide is None:
            return None
        if self.guide.stepwise and not self.in_target():
            chosen = self.pipeline.next(key)
            return chosen.to(choice.chosen.device) if chosen is not None and choice.accepts(chosen) else None
        return self.guide.hints.chosen_for(choice) if key[0] in self.guide.sites else None


class GoldenChoices(_Watching):
    """Golden's distance from eager is then rounding alone, and no flipped tie or other noise excuses a fault."""

    def __init__(self, trace: Trace, in_target: Callable[[], bool], tally: Tally, call: tuple[int, int]) -> None:
        super().__init__(in_target)
        self.made = _Queues((each.key, each) for each in trace.made)
        self.dtypes, self.tally, self.call = _Queues(trace.draws), tally, call

    def draw(self, site: Site, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """The numbers that a stream gives, and how many it uses up, depend on the dtype."""
        given = next(filter(_is_inexact, args), None)
        own = kwargs.get("dtype") or (torch.get_default_dtype() if given is None else given.dtype)
        dtype = self.dtypes.next(_draw_key(site, args))
        if dtype in (None, own) or not own.is_floating_point:
            return func(*args, **kwargs)
        narrow = [each.to(dtype) if _is_inexact(each) else each for each in args]
        takes_dtype = given is None or kwargs.get("dtype") is not None
        result = func(*narrow, **({**kwargs, "dtype": dtype} if takes_dtype else kwargs))
        if site.operator == "native_dropout":
            kept = 1 - args[1] if args[2] is not False else 1
            return args[0] * result[1] * (1 / kept if kept else 0), result[1]
        if writes_in_place(func):
            return args[0].copy_(result)
        return pytree.tree_map_only(_is_inexact, functools.partial(Tensor.to, dtype=own), result)

    def choose(self, key: Key, choice: Choice) -> Tensor | None:
        if (made := self.made.next(key)) is None:
            return None
        if not choice.accepts(made.chosen):
            self.tally.add_unmatched(made, self.call)
            return None
        self.tally.add(made, choice, self.call)
        return choice.as_golden(made.chosen.to(choice.chosen.device), made.eps)

    def finish(self) -> None:
        for waiting in self.made.waiting.values():
            for made in waiting:
                self.tally.add_unmatched(made, self.call)
