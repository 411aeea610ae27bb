"""What to do about each kind of caveat."""

CURES = {
    "no_golden": "Give the class a `golden` that can run at a higher precision, or declare `bounds`.",
    "check_deselected": "Run again without the -k, -m or --deselect that left the check out.",
    "random_draws": "Pass the noise in as an input, or call `.eval()` if it is dropout.",
    "not_repeated": "Define `reset(self, model)`, so that each call can be made again.",
    "blank_output": "Add an input that gives finite, varied results, and return them from `run`.",
    "discrete_outputs": "Return the scores from `run` too.",
    "choices_unseen": "Return the scores too.",
    "zero_gradient": "Start from weights that are not zero, or take an optimiser step in `run`.",
    "noisy_gradient": "Take fewer or smaller training steps.",
    "gradient_ties": "Qualify the same step in fp32 without TF32, on a small batch, where few ties flip.",
    "unobserved_state": "Build the package with `aoti()`, which shows its buffers.",
    "python_state_lost": "Keep that state in a buffer, or change it outside the target.",
    "not_swept": "Declare a `sweep`, with a `reset` if the model has state, or add inputs of other sizes.",
    "kernels_not_judged": "Remove the cause that it names, or add `bounds` that are tight enough for your task.",
    "external_runtime": "Make sure that the variant loads the very file that ships.",
    "barely_compiled": "Remove the graph breaks that the report lists, or compile more of the model.",
    "other_backend": "Use Inductor, as `inductor()` does, unless this back end is the one that ships.",
    "recompiles": "The report names the value that changes; keep it fixed, or make it a tensor.",
    "state_dict_changed": "Use `inductor()` or `model.compile()`, which keep the keys.",
    "lossy_unchanged": "Make the step's filter match the layers that it is meant for.",
    "unchecked_package": "Build it with `aoti()`, which records the inputs that it accepts.",
    "rebuilt_package": "Build the file once, and qualify it with `package(path)`.",
}


def cure_of(kind: str) -> str | None:
    return CURES.get(kind)
