"""Collection: which tests a declaration gets, and what the report says of a variant before anything runs."""

import dataclasses
import inspect
import operator
import os
import re
import shlex
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import pytest

from torchqual._util.errors import DeclarationError
from torchqual._util.hashing import hash_text
from torchqual.comparison import Bounds
from torchqual.comparison.metrics import checked_metrics, split_budget
from torchqual.declare.declaration import misspelt_members
from torchqual.declare.fixtures import fixture_names, run_may_take_fixtures
from torchqual.declare.space import Sweep
from torchqual.declare.variant import Variant
from torchqual.execute.job import Host, Location
from torchqual.findings import Check, Declared, Status
from torchqual.plugin.checklist import CHECKLIST
from torchqual.plugin.plan import Entry
from torchqual.plugin.settings import COLLECTED, SETTINGS
from torchqual.report.measured import MetricLimit, Span
from torchqual.report.model import CheckResult, Declarations, DeclaredBounds, DeclaredSweep, Result, Verdict

BUILT_IN = "torchqual_check"
"""The attribute of a built-in test that holds its check."""


def variant_names(declared: Any) -> list[str]:
    """A wrong `variants` gets one stand-in name, whose tests then say what is wrong."""
    if isinstance(declared.variants, Mapping) and declared.variants:
        return [str(name) for name in declared.variants]
    return ["variants"]


def declared_variant(declared: Any, name: str) -> Variant:
    """The variant's declarations, which a plain function, or a wrong entry, has none of."""
    variants = declared.variants if isinstance(declared.variants, Mapping) else {}
    found = {str(key): value for key, value in variants.items()}.get(name)
    return found if isinstance(found, Variant) else Variant(lambda model, example: model)


def class_of(item: pytest.Function) -> pytest.Class:
    assert isinstance(item.parent, pytest.Class)
    return item.parent


class Case(NamedTuple):
    """A class with one value for each of its parameters. Each gets results of its own."""

    node: pytest.Class
    label: str
    """Such as `[small]`, and empty where there are no parameters."""
    parameters: Mapping[str, Any]

    @property
    def nodeid(self) -> str:
        return self.node.nodeid + self.label

    @property
    def name(self) -> str:
        return self.node.name + self.label


CASE = pytest.StashKey[Case]()


def case_of(item: pytest.Item) -> Case | None:
    return item.stash.get(CASE, None)


def _assign_cases(node: pytest.Class, items: list[pytest.Function]) -> None:
    """The built-in tests have no parameters but the class's and the variant."""
    cases: dict[str, Case] = {}
    for item in filter(check_of, items):
        variant = re.escape((variant_of(item) or "").encode("unicode_escape").decode())
        parameters = {name: value for name, value in _parameters(item).items() if name != "variant"}
        label = re.sub(rf"^{variant}-|-{variant}(?=-|$)", "", item.callspec.id, count=1) if parameters else ""
        item.stash[CASE] = cases.setdefault(label, Case(node, f"[{label}]" if parameters else "", parameters))
    for item in items:
        if CASE not in item.stash:
            own = _parameters(item)
            matches = (
                case
                for same in (operator.is_, lambda one, other: repr(one) == repr(other))
                for case in cases.values()
                if all(same(own.get(name), value) for name, value in case.parameters.items())
            )
            item.stash[CASE] = next(matches, None) or next(iter(cases.values()))


def host_of(item: pytest.Function) -> Host | None:
    """None where a built-in test has no fixture but ours, so that a child needs no pytest session."""
    theirs = [name for name in item.fixturenames if name not in ("request", "variant") and "_torchqual" not in name]
    if not (theirs or run_may_take_fixtures(item.cls)):
        return None
    node = "::".join([str(item.path), *class_of(item).nodeid.split("::")[1:]])
    # pytest-cov erases its data before any option can be changed.
    without_coverage = ["--no-cov"] if item.config.pluginmanager.has_plugin("pytest_cov") else []
    return Host((*map(str, item.config.invocation_params.args), *without_coverage), node, item.name)


def _parameters(item: pytest.Item) -> Mapping[str, Any]:
    callspec = getattr(item, "callspec", None)
    return callspec.params if callspec else {}


def variant_of(item: pytest.Item) -> str | None:
    return _parameters(item).get("variant")


def check_of(item: pytest.Item) -> Check[Any] | None:
    """None for a test of the user's own."""
    return getattr(item.function, BUILT_IN, None) if isinstance(item, pytest.Function) else None


def name_of(item: pytest.Function) -> str:
    """In the report: a check's id, or a user's test without `test_` and without the variant."""
    if check := check_of(item):
        return check.id.value
    parameters = [
        str(value) for key, value in _parameters(item).items() if key not in ("variant", *item.stash[CASE].parameters)
    ]
    name = item.originalname.removeprefix("test_")
    if not parameters:
        return name
    plain = all(" at 0x" not in text and len(text) < 40 for text in parameters)
    return f"{name}[{'-'.join(parameters) if plain else item.callspec.id}]"


def mistakes(declared: Any) -> Iterator[str]:
    """What would make a class prove less than it seems to, without a word."""
    for name, member in misspelt_members(declared):
        yield f"`{name}` does nothing; did you mean `{member}`? If not, give it another name"
    if declared.variants is None:
        return
    if declared.__init__ is not object.__init__ or declared.__new__ is not object.__new__:
        yield "pytest cannot collect a class that has `__init__` or `__new__`; set things up in `model`"
    for check in CHECKLIST:
        test = getattr(declared, check.test_name, None)
        if getattr(test, BUILT_IN, None) is not check or inspect.unwrap(test) is not test:  # type: ignore[arg-type]
            yield f"`{check.test_name}` would replace the built-in check `{check.id}`; give your test another name"


class QualificationClass(pytest.Class):
    def collect(self) -> list[Any]:
        if found := list(mistakes(self.obj)):
            raise self.CollectError("\n".join(f"{self.name}: {mistake}" for mistake in found))
        marks = [mark.args[0] if mark.args else mark.kwargs["argnames"] for mark in self.iter_markers("parametrize")]
        named = [name.strip() for names in marks for name in (names.split(",") if isinstance(names, str) else names)]
        if needed := [name for name in (*fixture_names(self.obj), *named) if name]:
            self.add_marker(pytest.mark.usefixtures(*needed))
        nodes = [node for node in super().collect() if self._applies(node)]
        _assign_cases(self, [node for node in nodes if isinstance(node, pytest.Function)])
        # Selection by node id hides the other tests from every later hook.
        known = self.config.stash.setdefault(COLLECTED, [])
        seen = {item.nodeid for item in known}
        known += [node for node in nodes if isinstance(node, pytest.Function) and node.nodeid not in seen]
        return nodes

    def istestfunction(self, obj: object, name: str) -> bool:
        """The built-in checks run whatever the project's `python_functions` setting says."""
        return any(name == check.test_name for check in CHECKLIST) or super().istestfunction(obj, name)

    def _applies(self, node: Any) -> bool:
        if (check := check_of(node)) is None:
            return True
        variant = declared_variant(self.obj, variant_of(node) or "")
        given = (self.config.getoption(name) is not None for name in ("qualify_baseline", "qualify_snapshot"))
        return bool(check.applies(Declared(self.obj, variant, *given)))


def slug(text: str, key: str) -> str:
    """A file name that says what it is for, whatever the text holds."""
    return f"{re.sub(r'[^A-Za-z0-9_]+', '-', text)[:60].strip('-')}-{hash_text(key)[:6]}"


def location_of(node: pytest.Class) -> Location:
    conftests = [
        (plugin.__name__, str(file))
        for plugin in node.config.pluginmanager.get_plugins()
        if isinstance(plugin, ModuleType)
        and (file := Path(getattr(plugin, "__file__", None) or "")).name == "conftest.py"
        and file.parent in node.path.parents
    ]
    names = [each.name for each in node.listchain() if isinstance(each, pytest.Class)]
    return Location([*sorted(conftests, key=lambda each: len(each[1])), (node.module.__name__, str(node.path))], names)


def plan_entry(case: Case, name: str, items: list[pytest.Function], selected: set[str], flags: list[str]) -> Entry:
    """`flags` are for the command that re-runs the variant."""
    node = case.node
    declared, variant = node.obj, declared_variant(node.obj, name)
    own = [item for item in items if variant_of(item) == name]
    # -k matches parts of names, so the brackets keep "jit" from selecting "jit-fp8" too.
    tag = f"[{own[0].callspec.id}]" if own else ""
    path = os.path.relpath(node.path, node.config.invocation_params.dir)
    only = ["-k", tag] if re.fullmatch(r"[\w.+\[\]-]+", tag) else []
    rerun = shlex.join(["pytest", "::".join([path, *node.nodeid.split("::")[1:]]), *only, *flags])
    budget, budgeted_metrics = split_budget(variant.lossy.budget) if variant.lossy else (None, ())
    result = Result(
        id=f"{case.nodeid}[{name}]",
        model=case.name,
        variant=name,
        run=0,
        verdict=Verdict.INCOMPLETE,
        reason=None,
        known_failure=str(variant.known_failure) if variant.known_failure else None,
        margin=None,
        rerun=node.config.stash[SETTINGS].command or rerun,
        settings={str(key): repr(value) for key, value in variant.settings.items() if value is not None},
        declared=Declarations(
            bounds=_bounds(variant.bounds or declared.bounds),
            lossy_budget=_lossy_budget(budget) if variant.lossy else None,
            min_speedup=_number(declared.min_speedup),
            max_warm_start_s=_number(declared.max_warm_start_s),
            reuses_outputs=bool(variant.reuses_outputs),
            sweep=_sweep(declared.sweep),
            metrics=_metrics(declared.metrics),
            lossy_metrics=_metrics(budgeted_metrics),
        ),
        checks=[
            CheckResult(
                name=name_of(item),
                nodeid=item.nodeid,
                description=(inspect.getdoc(item.function) or "").split("\n\n")[0],
                shared=variant_of(item) is None,
                status=Status.NOT_RUN if item.nodeid in selected else Status.DESELECTED,
                messages=[],
            )
            for item in items
            if variant_of(item) in (name, None)
        ],
        notes=[],
        about=_about(declared),
    )
    return Entry(result, slug(f"{case.name}-{name}", result.id))


def _bounds(bounds: object) -> DeclaredBounds | None:
    if not isinstance(bounds, Bounds):
        return None
    return DeclaredBounds(**dataclasses.asdict(bounds) | {"finite": bool(bounds.finite)})


def _lossy_budget(bounds: Bounds | None) -> DeclaredBounds | None:
    """Where metrics are the whole budget, each output's is the loosest that there is."""
    if bounds and (bounds.limits or bounds.mismatches):
        return _bounds(bounds)
    finite = bounds is None or bool(bounds.finite)
    return DeclaredBounds(mean=None, p99=None, max=None, relative_rms=None, mismatches=1.0, finite=finite)


def _metrics(declared: object) -> list[MetricLimit] | None:
    try:
        metrics = checked_metrics(declared)
    except DeclarationError:  # the variant's tests say so
        return None
    return [MetricLimit(name=each.label, at_least=each.at_least, at_most=each.at_most) for each in metrics] or None


def _about(declared: type) -> str | None:
    """Its docstring, or that of the nearest of the user's own base classes."""
    theirs = (
        each
        for each in declared.__mro__
        if each.__module__.partition(".")[0] not in ("torchqual", *sys.stdlib_module_names)
    )
    return next((inspect.cleandoc(each.__doc__)[:4000] for each in theirs if isinstance(each.__doc__, str)), None)


def _number(value: object) -> float | None:
    return float(value) if isinstance(value, int | float) else None


def _sweep(sweep: object) -> DeclaredSweep | None:
    if not isinstance(sweep, Sweep):
        return None
    sizes = {
        str(name): Span(
            least=float(each[0]), greatest=float(each[-1]), step=int(each[-1] - each[0]) // max(len(each) - 1, 1) or 1
        )
        for name, each in sweep.choices().items()
    }
    values = Span(least=float(sweep.values[0]), greatest=float(sweep.values[1])) if sweep.values else None
    return DeclaredSweep(
        sizes=sizes, layouts=list(sweep.layouts), values=values, examples=sweep.examples, recompiles=sweep.recompiles
    )


def outside_shard(config: pytest.Config, items: list[pytest.Item], index: int, count: int) -> list[pytest.Item]:
    """The tests of other shards. Variants are dealt out in the order of their ids, so every shard agrees."""
    ours = {item.nodeid: item for item in config.stash[COLLECTED]}

    def key(item: pytest.Item) -> tuple[str, str]:
        # A test that takes no variant goes with its class's first.
        function = ours[item.nodeid]
        return function.stash[CASE].nodeid, variant_of(item) or variant_names(function.cls)[0]

    mine = sorted({key(item) for item in ours.values()})[index - 1 :: count]
    return [item for item in items if item.nodeid in ours and key(item) not in mine]
