"""A trial's figures, as the report holds them."""

from collections.abc import Iterable
from pathlib import Path

from torch import Tensor

from torchqual._util.hashing import hash_file, hash_text
from torchqual._util.tree.tensors import inner_tensors
from torchqual.comparison import compare
from torchqual.declare.target import weights_of
from torchqual.explain.picture import picture
from torchqual.findings import CheckId
from torchqual.judge import Measurement
from torchqual.report.measured import Evidence, Kernels, Measured, Output, PackageFile, Provenance, loss_of
from torchqual.trial.setup import Started
from torchqual.trial.trial import Trial, artifacts_of

MOST_OUTPUTS = 200


def figures_of(trial: Trial, shipped: Started) -> Measured:
    """`shipped` is the build as it was declared, which for a random model is not the trial's."""
    reference, recording, artifacts = trial.setup.reference, shipped.recording, artifacts_of(shipped)
    outputs = [output_figures(each) for each in trial.judgement.measured]
    nearest = set(sorted(range(len(outputs)), key=lambda index: -outputs[index].used)[:MOST_OUTPUTS])
    others = [output.mean_error() for index, output in enumerate(outputs) if index not in nearest]
    ours, theirs = (each.operators.counts.total() if each.operators else 0 for each in (recording, reference.eager))
    return Measured(
        calls=len(shipped.calls),
        calls_made=len(recording.calls),
        repeats=len(recording.repeats),
        precision=reference.precision.name,
        weight_bytes=None if artifacts else _bytes(weights_of(shipped.candidate.side.model).values()) or None,
        evidence=Evidence(
            ran=sorted(recording.ran),
            graphs=shipped.candidate.watch.graphs,
            recompiles=sum(call.evidence.graphs for call in recording.every[1:]),
            graph_breaks=sum(shipped.graph_breaks.values()),
            break_reasons=list(shipped.graph_breaks)[:10],
            eager_operators=(ours, theirs),
        ),
        build=shipped.start,
        outputs=[outputs[index] for index in sorted(nearest)],
        other_errors=list(filter(None, others)) or None,
        output_paths=list(dict.fromkeys(path for call in reference.eager.calls for path in call.outputs.tensors())),
        loss=_loss(trial, outputs),
        kernels=kernel_figures(trial),
        ties=trial.judgement.ties,
        picture=picture(trial.judgement, trial.started.recording, trial.judgement.reference or reference),
        provenance=Provenance(
            weights=hash_text(repr(shipped.weights)),
            inputs=shipped.identity.inputs,
            packages=_files(each.path for each in artifacts),
            weights_files=_files(file for each in artifacts if (file := each.weights_file) and file.is_file()),
        ),
        ranges={f"{each.name}, {axis}": span for each in artifacts for axis, span in each.ranges.items()},
    )


def _files(paths: Iterable[Path]) -> list[PackageFile]:
    return [
        PackageFile(path=str(path), sha256=hash_file(path), size=path.stat().st_size) for path in dict.fromkeys(paths)
    ]


def _bytes(weights: Iterable[object]) -> int:
    """A quantised weight counts as what it holds, and a tied one once."""
    distinct = {id(weight): weight for weight in weights if isinstance(weight, Tensor)}.values()
    return sum(
        _bytes(inner.values()) if (inner := inner_tensors(weight)) else weight.numel() * weight.element_size()
        for weight in distinct
    )


def is_comparable(trial: Trial) -> bool:
    """Whether every call gave values that mean something beside eager's."""
    by_chance = (trial.setup.reference.random and trial.judgement.findings) or trial.setup.reference.unrepeatable
    return CheckId.ERROR in trial.judgement.completed and not by_chance


def _loss(trial: Trial, outputs: list[Output]) -> float | None:
    setup = trial.setup
    if not is_comparable(trial):
        return None
    if setup.variant.lossy or trial.judgement.ties:  # then `outputs` are not against the plain eager model
        outputs = [
            output_figures(Measurement(CheckId.ERROR, ours.number, 0, output))
            for ours, theirs in zip(trial.started.recording.calls, setup.exact.eager.calls, strict=True)
            for output in compare(ours.outputs, theirs.outputs, device=setup.subject.device).outputs
        ]
    return loss_of(outputs)


def kernel_figures(trial: Trial) -> Kernels | None:
    return trial.inspector.evidence().figures if trial.inspector.has_verdict else None


def output_figures(measurement: Measurement) -> Output:
    output = measurement.output
    return Output(
        check=measurement.check.value,
        call=measurement.call,
        repeat=measurement.repeat,
        path=output.path,
        shape=output.shape,
        dtype=output.dtype,
        mean=output.mean,
        p99=output.p99,
        max=output.max,
        worst=output.worst,
        rms=output.rms,
        noise=output.noise,
        used=output.nearest.used if output.nearest else 0.0,
        limits=list(output.limits),
        sensitivity=output.sensitivity,
    )
