"""Calls that eager refuses. Compilers drop checks, so the variant may answer them with nonsense."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from torchqual._util.devices import is_usable, synchronize
from torchqual._util.errors import DeclarationError, first_line
from torchqual._util.tree import as_calls, clone
from torchqual.declare.declaration import Declaration
from torchqual.declare.subject import Route
from torchqual.findings import CheckId, Finding, Kind, Note, Phase, Remark, Status, check
from torchqual.record.calling import call_with_gradients
from torchqual.record.observe import ModelError, blaming_the_model
from torchqual.trial.stages import Blame, Stage
from torchqual.trial.trial import Trial

ID = CheckId.REJECTED


@check(ID, Phase.BUILD, applies=lambda declared: declared.declaration.rejected is not Declaration.rejected)
def rejected(trial: Trial) -> Iterator[Remark]:
    """The variant raises on each call that eager refuses."""
    setup, candidate = trial.setup, trial.started.candidate
    device, side = setup.subject.device, replace(candidate.side, subject=setup.subject.routed(Route()))
    setup.progress(Stage("making the rejected calls"))
    try:
        calls = as_calls(side.declaration.rejected(device), device)
    except DeclarationError as error:
        raise DeclarationError(str(error).replace("`inputs`", "`rejected`")) from None
    for number, call in enumerate(calls, 1):
        point = f"rejected call {number}"

        def on_the_variant(call: object = call) -> None:
            with candidate.running(), blaming_the_model():
                side.reset()
                call_with_gradients(side, clone(call))
                synchronize(device)

        setup.progress(Stage(f"making {point}", Blame.VARIANT_IF_FATAL))
        ours = _refusal(on_the_variant)
        if is_usable(device):
            setup.progress(Stage(f"running eager at {point}"))
            theirs = _refusal(lambda call=call: setup.eager.exact([call], Route()))  # type: ignore[misc]
            if theirs is None:
                text = "eager does not raise on it; move it to `inputs`"
                yield Finding(ID, Kind.DECLARATION, text, point=point, status=Status.INCOMPLETE)
            elif ours is None:
                yield Finding(ID, Kind.ACCEPTED, f"it returned a result, where eager raises {theirs}", point=point)
            elif ours.partition(":")[0] != theirs.partition(":")[0]:
                yield Note(f"on {point}, eager raises {theirs}, and the variant {ours}")
        if not is_usable(device) and number < len(calls):
            text = "it trips an assertion on the GPU, after which no further call can run; put it last"
            yield Finding(ID, Kind.NOTHING_COMPARED, text, point=point, status=Status.INCOMPLETE)
            return


def _refusal(call: Callable[[], object]) -> str | None:
    try:
        call()
    except ModelError as error:
        return first_line(error).removeprefix("ModelError: ")
    return None
