"""What differs between the circumstances of two runs."""

import json

from msgspec.structs import asdict

from torchqual.report.model import Report, Run

NAMES = {"device_name": "hardware", "cuda": "CUDA", "triton": "Triton", "python": "Python", "compiler": "C++ compiler"}


def differences(old: Run, new: Run) -> list[str]:
    if not (old.environment.torch and new.environment.torch):  # such a run ended before it had looked
        return []
    before, now = _facts(old, new), _facts(new, old)
    return [
        f"{name}: {now.get(name, 'none')}, was {before.get(name, 'none')}"
        for name in now | before
        if now.get(name) != before.get(name)
    ]


def differences_from(baseline: Report, run: Run) -> list[str]:
    """From the baseline's most similar run."""

    def distance(old: Run) -> tuple[bool, int]:
        return old.environment.device_name != run.environment.device_name, len(differences(old, run))

    return differences(min(baseline.runs, key=distance), run)


def _facts(run: Run, other: Run) -> dict[str, str]:
    """Without what the other one's torchqual did not yet record."""
    fields = asdict(run.environment)
    if other.environment.libraries is None or run.environment.libraries is None:
        fields |= dict.fromkeys(("compiler", "libraries", "variables"))
    libraries, variables, changed = (fields.pop(name) for name in ("libraries", "variables", "uncommitted_changes"))
    if fields["commit"]:
        fields["commit"] = fields["commit"][:10] + (" with uncommitted changes" if changed else "")
    facts = {NAMES.get(name, name): str(value) for name, value in fields.items() if value is not None}
    options = {f"option {key}": json.dumps(value)[:200] for key, value in run.options.items()}
    return facts | (libraries or {}) | (variables or {}) | options
