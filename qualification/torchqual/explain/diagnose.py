"""Where a failure comes from: the first wrong stage, the settings that cure it, and the submodule."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from torchqual._compat.dynamo import recompile_limit
from torchqual._compat.inductor import bisect_compiler, inductor_settings
from torchqual._util.devices import release_memory
from torchqual.declare.subject import Subject
from torchqual.declare.target import locate, modules_of
from torchqual.declare.variant import Example
from torchqual.findings import Kind
from torchqual.recipes.stand_ins.lending import lending_stand_in
from torchqual.report.measured import Diagnosis
from torchqual.trial.setup import Setup
from torchqual.trial.stages import Blame, Stage
from torchqual.trial.trial import run_trial

STAGES = {"eager": "capture", "aot_eager_decomp_partition": "AOTAutograd", "inductor": "Inductor"}
Cure = dict[str, bool | int]
CURES: list[Cure] = [
    {"pattern_matcher": False},
    {"joint_graph_constant_folding": False},
    {"emulate_precision_casts": True},
    {"split_reductions": False},
    {"max_fusion_size": 1, "epilogue_fusion": False},
    {"layout_optimization": False},
    {"fx_graph_cache": False},
]
Build = Callable[[Any, Example], Any]


def diagnose(setup: Setup) -> Diagnosis:
    variant = setup.variant
    kwargs = {key: variant.settings[key] for key in ("mode", "options", "dynamic") if key in variant.settings}

    def is_right(build: Build, label: str, settings: Cure | None = None) -> bool:
        setup.progress(Stage(f"diagnosing: {label}", Blame.NOBODY))
        release_memory()
        fresh = Setup.here(setup.subject, replace(variant, build=build), setup.reference, setup.exact)
        # Layers of one class share their code, and so its recompile limit.
        with inductor_settings(settings or {}), recompile_limit(256):
            try:
                found = run_trial(replace(fresh, eager=setup.eager)).judgement
            except Exception:  # a stage that cannot compile the model is a wrong one
                return False
        return all(finding.kind is Kind.NOT_COMPILED for finding in found.failures)

    def compiling(backend: str, names: list[str] | None = None) -> Build:
        def build(model: Any, example: Example) -> Any:
            chosen = kwargs if backend == "inductor" else {"dynamic": kwargs.get("dynamic")}
            for target in setup.subject.targets if names is None else names:
                model = lending_stand_in(model, target, lambda method: torch.compile(method, backend=backend, **chosen))
            return model

        return build

    backend = next((name for name, stage in STAGES.items() if not is_right(compiling(name), stage)), None)
    cures, submodule, subsystem = [], None, None
    if backend in (None, "inductor"):
        cures = [cure for cure in CURES if is_right(variant.build, f"trying {cure}", cure)]
    if backend:
        submodule = _narrow(
            setup.subject, lambda names: not is_right(compiling(backend, names), f"compiling only {', '.join(names)}")
        )
    if backend not in (None, "eager"):
        only = compiling("inductor", [submodule] if submodule else None)
        if bisected := bisect_compiler(lambda: is_right(only, "torch's compiler bisector")):
            _, subsystem, _ = bisected
    stage = STAGES[backend] if backend else None
    summary = _summary(stage, subsystem, submodule, cures)
    return Diagnosis(stage=stage, subsystem=subsystem, submodule=submodule, cures=cures, summary=summary)


def _narrow(subject: Subject, is_wrong: Callable[[list[str]], bool]) -> str | None:
    """The deepest submodule that gives the fault when it alone is compiled, found by halving."""
    model = subject.side().model
    owner = locate(model, subject.targets[0])[0] if len(subject.targets) == 1 else model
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


def _summary(stage: str | None, subsystem: str | None, submodule: str | None, cures: list[Cure]) -> str:
    if stage:
        named = f"{stage} ({subsystem})" if subsystem else stage
        place = f"the submodule {submodule}" if submodule else "no single submodule"
        found = f"the first wrong stage is {named}, in {place}"
    else:
        found = "plain torch.compile is right at every stage, so suspect the variant's own code, settings or package"
    settings = " or ".join(", ".join(f"{key}={value}" for key, value in cure.items()) for cure in cures)
    return f"{found}; cured by the Inductor setting {settings}" if cures else f"{found}; no common setting cures it"
