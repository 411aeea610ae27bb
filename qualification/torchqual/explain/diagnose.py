"""Where a failure comes from: the first wrong stage, the settings that cure it, and the submodule."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from torchqual._compat.dynamo import recompile_limit
from torchqual._compat.inductor import bisect_compiler, inductor_settings
from torchqual._util.devices import release_memory
from torchqual.declare.declaration import Subject
from torchqual.declare.target import locate, modules_of
from torchqual.declare.variant import Example, Variant
from torchqual.recipes.stand_ins.lending import lending_stand_in
from torchqual.record.reference import Reference
from torchqual.trial.trial import run_trial

STAGES = {"eager": "capture", "aot_eager_decomp_partition": "AOTAutograd", "inductor": "Inductor"}
CURES: list[dict[str, Any]] = [
    {"pattern_matcher": False},
    {"joint_graph_constant_folding": False},
    {"emulate_precision_casts": True},
    {"split_reductions": False},
    {"max_fusion_size": 1, "epilogue_fusion": False},
    {"layout_optimization": False},
    {"fx_graph_cache": False},
]
Build = Callable[[Any, Example], Any]


def diagnose(
    subject: Subject, variant: Variant, reference: Reference, progress: Callable[[str], None]
) -> dict[str, Any]:
    kwargs = {key: variant.settings[key] for key in ("mode", "options", "dynamic") if key in variant.settings}

    def is_right(build: Build, label: str, settings: dict[str, Any] | None = None) -> bool:
        progress(f"diagnosing: {label}")
        release_memory()
        # Layers of one class share their code, and so its recompile limit.
        with inductor_settings(settings or {}), recompile_limit(256):
            try:
                found = run_trial(subject, replace(variant, build=build), reference).judgement
            except Exception:
                return False
        return all(finding.kind == "not compiled" for finding in found.failures)

    def compiling(backend: str, names: list[str] | None = None) -> Build:
        def build(model: Any, example: Example) -> Any:
            chosen = kwargs if backend == "inductor" else {"dynamic": kwargs.get("dynamic")}
            for target in [example.target] if names is None else names:
                model = lending_stand_in(model, target, lambda method: torch.compile(method, backend=backend, **chosen))
            return model

        return build

    backend = next((name for name, stage in STAGES.items() if not is_right(compiling(name), stage)), None)
    result: dict[str, Any] = {"stage": STAGES.get(backend or ""), "submodule": None, "subsystem": None, "cures": []}
    if backend in (None, "inductor"):
        result["cures"] = [cure for cure in CURES if is_right(variant.build, f"trying {cure}", cure)]
    if backend:
        path = _narrow(
            subject, lambda names: not is_right(compiling(backend, names), f"compiling only {', '.join(names)}")
        )
        result["submodule"] = path
        if backend != "eager":
            only = compiling("inductor", [path] if path else None)
            bisected = bisect_compiler(lambda: is_right(only, "torch's compiler bisector"))
            result["subsystem"] = bisected and bisected[1]
    return result | {"summary": _summary(result)}


def _narrow(subject: Subject, is_wrong: Callable[[list[str]], bool]) -> str | None:
    """The deepest submodule that gives the fault when it alone is compiled, found by halving."""
    model = subject.side().model
    owner, _ = locate(model, subject.kind.target)
    modules = {
        prefix + name: module for prefix, root in modules_of(model).items() for name, module in root.named_modules()
    }
    path = next((name.rstrip(".") for name, module in modules.items() if module is owner), "")
    # Lists and dicts of layers have no forward to compile, so their members count as children.
    callable_ = [name.rstrip(".") for name, module in modules.items() if type(module).forward is not nn.Module.forward]
    del model, owner, modules
    found = None
    while True:
        below = [name for name in callable_ if name and name != path and name.startswith(f"{path}." if path else "")]
        group = [name for name in below if not any(name.startswith(f"{other}.") for other in below)]
        if not group or not is_wrong(group):
            return found
        while len(group) > 1:
            halves = group[: len(group) // 2], group[len(group) // 2 :]
            if (wrong := next((half for half in halves if is_wrong(half)), None)) is None:
                return found
            group = wrong
        found = path = group[0]


def _summary(result: dict[str, Any]) -> str:
    if result["stage"]:
        parts = [
            f"the first wrong stage is {result['stage']}" + (f" ({result['subsystem']})" if result["subsystem"] else "")
        ]
        parts.append(f"in the submodule {result['submodule']}" if result["submodule"] else "in no single submodule")
    else:
        parts = ["plain torch.compile is right at every stage, so suspect the variant's own code, settings or package"]
    cures = [", ".join(f"{key}={value}" for key, value in cure.items()) for cure in result["cures"]]
    return ", ".join(parts) + (
        f"; cured by the Inductor setting {' or '.join(cures)}" if cures else "; no common setting cures it"
    )
