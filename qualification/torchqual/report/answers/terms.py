"""The words that the page uses, for a reader who has not seen the manual."""

TERMS = {
    "eager": "The model as it was written, run by PyTorch without compiling. Each variant is compared with it.",
    "variant": "One compiled form of a model, such as torch.compile with some options, or a packaged file.",
    "verdict": "Qualified: every selected check held. Failed: a check found a difference, or the variant broke. "
    "Incomplete: nothing was proved. Skipped: it needs other hardware. Known failure: it fails, as was declared.",
    "caveat": "A reason why a pass proves less than it could. Each comes with its cure.",
    "margin": "How much of the allowed error is left, at the nearest limit. At 100% the variant has no error, "
    "and below 0% it fails. Rounding alone often leaves 40% to 80%.",
    "speed-up": "Eager's time for a call over the variant's. Below 1, the variant is slower. It is called faster or "
    "slower only if a repeat would agree, and unsteady if a repeat could differ by over 30%.",
    "latency": "The median time of one call, after warming up. Rounds that something else slowed down are left out.",
    "cold start": "The time to the first result in a new process with empty caches, which includes compiling.",
    "warm start": "The time to the first result in a second process, which finds the first one's caches.",
    "loss": "How far the outputs are from the eager model's without any lossy step: the mean error as a share of the "
    "output's typical size (its RMS), for the worst output. For labels it is the share that differ.",
    "metric": "A number in the task's own terms, such as the share of unchanged predictions. It is computed over all "
    "inputs, against the eager model without any lossy step.",
    "peak memory": "The most that a pass over the inputs allocates, beyond the weights and the inputs.",
    "size": "What has to be shipped: the variant's packages, or for torch.compile its weights.",
    "beaten": "Another variant qualified, is better in one figure by more than the noise, and is worse in none.",
    "lossy step": "A step that gives up accuracy on purpose, such as quantisation. It is judged apart from compiling.",
    "golden": "The eager model at a higher precision. Eager's distance from it shows how much rounding is normal.",
    "limit": "The most error that is allowed: a small multiple of eager's own rounding, or a declared bound. Limits "
    "apply to the mean error, its 99th percentile (p99), its maximum, and to a shared shift or scale.",
    "kernel": "One generated function or library call that compiled code launches.",
    "tie": "A choice, such as an argmax or a threshold, between scores so close that rounding decides it. The variant "
    "may choose otherwise than eager there, and the tie is then admitted.",
    "graph": "A stretch of the model that is compiled as one piece.",
    "graph break": "A place in the code that the compiler cannot follow. It ends a graph there, and goes on in Python.",
    "recompile": "A function was compiled again, because an assumption of its graph no longer held.",
    "CUDA graph": "A recording of kernel launches that the GPU replays, which saves the time of launching each.",
    "cache": "Where torch keeps compiled graphs. A hit reuses one, a miss compiles it, and a bypass cannot keep it.",
    "break-even": "After how many calls the time saved has paid for the cold start.",
    "baseline": "The report of an earlier, good run. A variant fails if it has become worse since.",
}
