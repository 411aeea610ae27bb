"""What a failure leaves behind: its tensors, and a script that reproduces it with torch alone."""

import pprint
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jinja2
import torch
from torch import Tensor, nn

from torchqual._compat.tensors import pytree
from torchqual._util.errors import first_line
from torchqual._util.files import private_folder
from torchqual._util.ranks import has_peers
from torchqual._util.tree import clone, tensors_in
from torchqual.declare.target import Arguments, entry, locate, modules_of, weights_of
from torchqual.record.calling import name_arguments
from torchqual.record.replay import record_target_calls
from torchqual.runtimes.aoti import PackageRuntime
from torchqual.trial.setup import Setup
from torchqual.trial.trial import Trial

MOST_BYTES = 2**29
MOST_CALLS = 16


def leave_reproduction(folder: Path, trial: Trial, swept: Arguments | None) -> list[str]:
    """`swept` is the failing input of a sweep. Returns notes on what could not be written."""
    recording, calls = trial.started.recording, trial.started.calls
    reference, failures = trial.judgement.reference or trial.setup.reference, trial.judgement.failures
    places = [(finding.repeat, finding.call) for finding in failures if finding.call]
    targets = trial.setup.subject.targets
    named = (each for finding in failures for each in targets if (finding.path or "").startswith(f"{each}()"))
    target = next(named, targets[0])
    repeat, number = min(places, default=(0, 1))
    calls = [calls[0], swept] if swept else calls[:number]
    tensors = {"inputs": name_arguments(calls[-1]).tensors()}
    if not swept and (ours := recording.find(number, repeat)):
        eager, golden = (reference.counterpart(side, ours) for side in (reference.eager, reference.golden))
        for name, call in (("eager", eager), ("compiled", ours), ("golden", golden)):
            if call:
                tensors[name] = call.results.tensors() | call.written.tensors() | call.gradients.tensors()
    if (size := sum(tensor.nbytes for tensor in tensors_in(tensors).values())) > MOST_BYTES:
        return [f"the failure's tensors were not saved: {size / 2**20:.0f} MiB is over {MOST_BYTES // 2**20}"]
    torch.save(tensors, private_folder(folder) / "tensors.pt")
    if has_peers():
        return ["no stand-alone script was written, since the model needs its other ranks"]
    try:
        _write_script(folder, trial.setup, target, calls * (repeat + 1), packaged=PackageRuntime.name in recording.ran)
    except Exception as error:  # many models do not export
        return [f"no stand-alone script was written: {first_line(error)}"]
    return []


def plain_compile_kwargs(settings: Mapping[str, Any]) -> dict[str, object]:
    """A variant's arguments for torch.compile, without what has no literal, such as a custom pass."""

    def is_plain(value: object) -> bool:
        return all(isinstance(leaf, str | int | float | None) for leaf in pytree.tree_leaves(value))

    known = {key: settings[key] for key in ("mode", "backend", "dynamic", "fullgraph") if key in settings}
    options = {key: value for key, value in (settings.get("options") or {}).items() if is_plain(value)}
    return {key: value for key, value in known.items() if is_plain(value)} | ({"options": options} if options else {})


class _Flat(nn.Module):
    """Tensors in and tensors out, so that loading it needs none of the model's classes."""

    def __init__(self, model: Any, target: str, call: Arguments) -> None:
        super().__init__()
        self.parts = nn.ModuleList(modules_of(locate(model, target)[0]).values())
        leaves, layout = pytree.tree_flatten(call)

        def run(tensors: tuple[Tensor, ...]) -> Any:
            given = iter(tensors)
            args, kwargs = pytree.tree_unflatten(
                [next(given) if isinstance(leaf, Tensor) else leaf for leaf in leaves], layout
            )
            return entry(model, target)(*args, **kwargs)

        self.run = run

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(tensors_in(self.run(tensors)).values())


def _write_script(folder: Path, setup: Setup, target: str, calls: list[Arguments], *, packaged: bool) -> None:
    subject, settings = setup.subject, setup.variant.settings
    side = subject.side(setup.variant.step)
    if (size := sum(weight.nbytes for weight in weights_of(side.model).values())) > MOST_BYTES:
        raise ValueError(f"the weights' {size / 2**20:.0f} MiB is over {MOST_BYTES // 2**20}")
    made = record_target_calls(side, [clone(call) for call in calls], target)[0][-MOST_CALLS:]

    def tensors(call: Arguments) -> list[Tensor]:
        return [leaf for leaf in pytree.tree_leaves(call) if isinstance(leaf, Tensor)]

    def signature(call: Arguments) -> list[Any]:
        return [(leaf.shape, leaf.dtype) if isinstance(leaf, Tensor) else leaf for leaf in pytree.tree_leaves(call)]

    def export(call: Arguments, name: str) -> None:
        flat = _Flat(subject.side(setup.variant.step).model, target, call)
        torch.export.save(
            torch.export.export(flat, tuple(tensor.detach().clone() for tensor in tensors(call))), folder / name
        )

    export(made[-1], "model.pt2")
    if packaged:  # a package is built on the first call, and then given the others
        export(made[0], "first.pt2")
    torch.save([tensors(call) for call in made if signature(call) == signature(made[-1])], folder / "calls.pt")
    template = jinja2.Template(
        Path(__file__).with_name("reproduce.py.jinja").read_text(), keep_trailing_newline=True, trim_blocks=True
    )
    script = template.render(
        version=str(torch.__version__),
        packaged=packaged,
        random=setup.reference.random,
        gradients=subject.declared.gradients,
        tolerance=setup.reference.precision.direct[2],
        compile_kwargs=pprint.pformat(plain_compile_kwargs(settings)),
    )
    (folder / "reproduce.py").write_text(script)
