"""A stand-in whose target runs on the original model, with the stand-in's attributes."""

import copy
import functools
import threading
import weakref
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import torch

from torchqual._compat.tensors import CHILDREN, FORWARD_HOOKS
from torchqual.declare.target import Call, as_model, locate, stand_in

ABSENT = object()


def lending_stand_in(model: Any, target: str, replace: Callable[[Call], Call]) -> Any:
    """Like `stand_in`, for targets that keep state in attributes.

    Hooks, closures and users' own wrappers are bound to the original, and a pipeline reads and resets the twin. So the
    twin lends its attributes to the original for each call, and takes back what the call changed.
    """
    original = as_model(model, target)
    owner, name = locate(original, target)
    twin = node = stand_in(original, target, lambda method: method)
    loans = []
    for step in target.split("."):
        if original is owner:
            break
        loans.append(Loan(original, node, frozenset({step, CHILDREN, *FORWARD_HOOKS})))
        original, node = getattr(original, step), getattr(node, step)
    loans.append(Loan(original, node, frozenset({name, *FORWARD_HOOKS})))
    # `model` may be a stand-in already, for another target. Its calls must now borrow from the new twin.
    twins = {id(loan.original): loan.twin for loan in loans}
    for loan in loans:
        earlier = {key: each for key, each in vars(loan.twin).items() if isinstance(each, LendingCall)}
        vars(loan.twin).update({key: each.borrowing_from(twins) for key, each in earlier.items()})
    vars(node)[name] = LendingCall(getattr(owner, name), replace, loans)
    return twin


@dataclass(frozen=True, eq=False)
class Loan:
    """`twin` lends `original` all its attributes but those that are `withheld`."""

    original: Any
    twin: Any
    withheld: frozenset[str]


class LendingCall:
    """Calls `replace(method)` while the loans last. A copy or a pickle applies `replace` to its own original."""

    def __init__(self, method: Call, replace: Callable[[Call], Call], loans: list[Loan]) -> None:
        functools.update_wrapper(self, method, updated=())  # pipelines inspect the signature
        self._method, self._replace, self._loans = method, replace, loans
        self._function = replace(method)
        self._borrowers = [Borrower.of(loan.original) for loan in loans]
        # A caller may be compiled too, and dynamo must not trace the bookkeeping.
        self._begin, self._end = torch.compiler.disable(Borrower.begin), torch.compiler.disable(Borrower.end)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        begun = []
        try:
            for borrower, loan in zip(self._borrowers, self._loans, strict=True):
                self._begin(borrower, loan)
                begun.append((borrower, loan))
            return self._function(*args, **kwargs)
        finally:
            for borrower, loan in reversed(begun):
                self._end(borrower, loan)

    def borrowing_from(self, twins: Mapping[int, Any]) -> "LendingCall":
        """With these twins, by the id of those that they were copied from."""
        call = object.__new__(LendingCall)
        vars(call).update(vars(self))
        call._loans = [Loan(each.original, twins.get(id(each.twin), each.twin), each.withheld) for each in self._loans]
        return call

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._method, self._replace, self._loans)

    def __deepcopy__(self, memo: dict[int, Any]) -> "LendingCall":
        # A copy of one submodule must not bring a copy of the pipeline around it.
        *parents, owner = self._loans
        loans = [loan for loan in parents if id(loan.twin) in memo] + [owner]
        return LendingCall(copy.deepcopy(self._method, memo), self._replace, copy.deepcopy(loans, memo))


class Borrower:
    """Keeps track of whose attributes one original holds.

    Calls of one twin may overlap, and the twin may be written to meanwhile, so only what changed is ever copied.
    Another twin of the same original waits for its turn, unless it is called from inside such a call.
    """

    _all: ClassVar["weakref.WeakValueDictionary[int, Borrower]"] = weakref.WeakValueDictionary()
    _making = threading.Lock()

    @classmethod
    def of(cls, original: Any) -> "Borrower":
        with cls._making:
            return cls._all.setdefault(id(original), cls(original))

    def __init__(self, original: Any) -> None:
        self._original = original
        self._calls: list[tuple[int, Loan]] = []
        """The thread and the loan of each call under way. The original holds the attributes of the last."""
        self._own: dict[str, object] = {}
        """The original's own attributes, put aside."""
        self._seen: dict[str, object] = {}
        """The attributes that the original had when they were last looked at."""
        self._changed, self._queue = threading.Condition(), threading.Lock()

    def begin(self, loan: Loan) -> None:
        thread = threading.get_ident()
        with self._changed:
            if any(thread == other for other, _ in self._calls):
                return self._switch([*self._calls, (thread, loan)])
        # The queue keeps a busy twin from starving another.
        with self._queue, self._changed:
            self._changed.wait_for(lambda: all(other is loan for _, other in self._calls))
            self._switch([*self._calls, (thread, loan)])

    def end(self, loan: Loan) -> None:
        with self._changed:
            calls = self._calls[::-1]
            calls.remove((threading.get_ident(), loan))
            self._switch(calls[::-1])
            self._changed.notify_all()

    def _switch(self, calls: list[tuple[int, Loan]]) -> None:
        attributes = vars(self._original)
        found = attributes.copy()
        if self._calls:
            self._give_back(found, self._calls[-1][1])
        else:
            self._own = found.copy()
        wanted = self._own.copy()
        if calls:
            loan = calls[-1][1]
            wanted = vars(loan.twin).copy()
            _copy(loan.withheld, self._own, wanted)
        _copy(_differences(found, wanted), wanted, attributes)
        self._calls, self._seen = calls, wanted
        if not calls:
            self._own, self._seen = {}, {}

    def _give_back(self, found: Mapping[str, object], loan: Loan) -> None:
        written, lent = _differences(self._seen, found), vars(loan.twin)
        _copy(written & loan.withheld, found, self._own)
        # Where the twin was written to as well, that write counts as the later one.
        untouched = [name for name in written - loan.withheld if lent.get(name, ABSENT) is self._seen.get(name, ABSENT)]
        _copy(untouched, found, lent)


def _differences(before: Mapping[str, object], after: Mapping[str, object]) -> set[str]:
    return {name for name, value in after.items() if before.get(name, ABSENT) is not value} | (before.keys() - after)


def _copy(names: Iterable[str], source: Mapping[str, object], into: dict[str, object]) -> None:
    for name in names:
        if name in source:
            into[name] = source[name]
        else:
            into.pop(name, None)
