"""Collection: which tests a declaration gets, and the plan that the report is kept against."""

import dataclasses
import inspect
import os
import re
import shlex
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import pytest

from torchqual._util.hashing import hash_text
from torchqual.declare.variant import Variant

COLLECTED = pytest.StashKey[list[pytest.Function]]()


def variant_names(kind: Any) -> list[str]:
    """A wrong `variants` gets one stand-in name, whose tests then say what is wrong."""
    return (
        [str(name) for name in kind.variants] if isinstance(kind.variants, Mapping) and kind.variants else ["variants"]
    )


def declared(kind: Any, name: str) -> Variant:
    """The variant's declarations, which a plain function, or a wrong entry, has none of."""
    found = (
        {str(key): value for key, value in kind.variants.items()}.get(name)
        if isinstance(kind.variants, Mapping)
        else None
    )
    return found if isinstance(found, Variant) else Variant(lambda model, example: model)


def class_of(item: pytest.Function) -> pytest.Class:
    assert isinstance(item.parent, pytest.Class)
    return item.parent


def variant_of(item: pytest.Item) -> str | None:
    return item.callspec.params.get("variant") if hasattr(item, "callspec") else None


def check_of(item: pytest.Function) -> str:
    """The test's name without `test_` and without the variant."""
    parameters = (
        [str(value) for key, value in item.callspec.params.items() if key != "variant"]
        if hasattr(item, "callspec")
        else []
    )
    plain = all(" at 0x" not in text and len(text) < 40 for text in parameters)
    suffix = "" if not parameters else f"[{'-'.join(parameters) if plain else item.callspec.id}]"
    return item.originalname.removeprefix("test_") + suffix


class QualificationClass(pytest.Class):
    def collect(self) -> list[Any]:
        nodes = [node for node in super().collect() if not isinstance(node, pytest.Function) or self._applies(node)]
        # Selection by node id hides the other tests from every later hook.
        known = self.config.stash.setdefault(COLLECTED, [])
        seen = {item.nodeid for item in known}
        known += [node for node in nodes if isinstance(node, pytest.Function) and node.nodeid not in seen]
        return nodes

    def _applies(self, item: pytest.Function) -> bool:
        kind, variant = self.obj, declared(self.obj, variant_of(item) or "")
        wanted = {
            "gradients": kind.gradients,
            "lossy_budget": variant.lossy,
            "sweep": kind.sweep or variant.dynamic,
            "carried_cache": kind.carried_caches,
            "warm_start_budget": kind.max_warm_start_s is not None,
            "speedup_budget": kind.min_speedup is not None,
            "known_failure": variant.known_failure,
            "baseline": self.config.getoption("qualify_baseline"),
        }
        return "verdicts" not in item.fixturenames or bool(wanted.get(check_of(item), True))


def slug(text: str, key: str) -> str:
    """A file name that says what it is for, whatever the text holds."""
    return f"{re.sub(r'[^A-Za-z0-9_]+', '-', text)[:60].strip('-')}-{hash_text(key)[:6]}"


def whereabouts(node: pytest.Class) -> tuple[list[tuple[str, str]], list[str]]:
    """The modules that a child must import, and the attributes that lead from the last to the class."""
    conftests = [
        (plugin.__name__, str(file))
        for plugin in node.config.pluginmanager.get_plugins()
        if isinstance(plugin, ModuleType)
        and (file := Path(getattr(plugin, "__file__", None) or "")).name == "conftest.py"
        and file.parent in node.path.parents
    ]
    names = [each.name for each in node.listchain() if isinstance(each, pytest.Class)]
    return [*sorted(conftests, key=lambda each: len(each[1])), (node.module.__name__, str(node.path))], names


def plan_entry(
    node: pytest.Class, name: str, items: list[pytest.Function], selected: set[str], flags: list[str]
) -> dict[str, Any]:
    """All that the report says of a variant before anything has run. `flags` are for the command that re-runs it."""
    kind, variant = node.obj, declared(node.obj, name)
    own = [item for item in items if variant_of(item) == name]
    # -k matches parts of names, so the brackets keep "jit" from selecting "jit-fp8" too.
    tag = f"[{own[0].callspec.id}]" if own else ""
    path = os.path.relpath(node.path, node.config.invocation_params.dir)
    only = ["-k", tag] if re.fullmatch(r"[\w.+\[\]-]+", tag) else []
    return {
        "id": f"{node.nodeid}[{name}]",
        "model": node.name,
        "variant": name,
        "slug": slug(f"{node.name}-{name}", f"{node.nodeid}[{name}]"),
        # `torchqual check` runs a file that is gone afterwards.
        "rerun": os.environ.get("TORCHQUAL_COMMAND")
        or shlex.join(["pytest", "::".join([path, *node.nodeid.split("::")[1:]]), *only, *flags]),
        "known_failure": variant.known_failure,
        "settings": {str(key): repr(value) for key, value in variant.settings.items() if value is not None},
        "declared": {
            "bounds": _plain(variant.bounds or kind.bounds),
            "lossy_budget": _plain(variant.lossy and variant.lossy.budget),
            "min_speedup": _plain(kind.min_speedup),
            "max_warm_start_s": _plain(kind.max_warm_start_s),
            "reuses_outputs": variant.reuses_outputs,
        },
        "checks": [
            {
                "name": check_of(item),
                "nodeid": item.nodeid,
                "description": (inspect.getdoc(item.function) or "").split("\n\n")[0],
                "shared": variant_of(item) is None,
                "status": "not run" if item.nodeid in selected else "deselected",
                "messages": [],
            }
            for item in items
            if variant_of(item) in (name, None)
        ],
    }


def _plain(value: Any) -> Any:
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return dataclasses.asdict(value)
    return value if isinstance(value, int | float) else None


def outside_shard(config: pytest.Config, items: list[pytest.Item], index: int, count: int) -> list[pytest.Item]:
    """The tests of other shards. Variants are dealt out in the order of their ids, so every shard agrees."""
    ours = {item.nodeid: item for item in config.stash[COLLECTED]}

    def key(item: pytest.Item) -> tuple[str, str]:
        # A test that takes no variant goes with its class's first.
        return item.nodeid.rpartition(f"::{item.name}")[0], variant_of(item) or variant_names(ours[item.nodeid].cls)[0]

    mine = sorted({key(item) for item in ours.values()})[index - 1 :: count]
    return [item for item in items if item.nodeid in ours and key(item) not in mine]
