"""Choices that a pipeline makes from its target's results, and feeds back into it."""

import numpy as np
import pytest
import torch
from choosing import precise, scored
from PIL import Image
from torch import nn
from transformers import LlamaConfig, LlamaForCausalLM, T5Config, T5ForConditionalGeneration
from trials import caveats, declare, first, judged, kinds, planted, traced

from torchqual import inductor
from torchqual.declare.target import stand_in


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(200, 32)
        self.head = nn.Sequential(nn.Linear(32, 64), nn.SiLU(), nn.LayerNorm(64), nn.Linear(64, 200))

    def forward(self, tokens):
        return self.head(self.embed(tokens[:, -4:]).mean(1)) * 4


PICKS = {
    "greedy": lambda logits: logits.argmax(-1),
    "sampled": lambda logits: torch.multinomial(logits.float().softmax(-1), 1)[:, 0],
    "in NumPy": lambda logits: torch.from_numpy(np.argmax(logits.float().numpy(), -1)),
}


def decoding(pick):
    def run(self, model, tokens):
        for _ in range(12):
            tokens = torch.cat([tokens, pick(model(tokens))[:, None]], 1)
        return [" ".join(map(str, row)) for row in tokens.tolist()]

    return declare(lambda: Recurrent().bfloat16(), lambda: [torch.randint(200, (64, 4))], run=run)


@pytest.mark.parametrize("pick", PICKS)
def test_decoding_qualifies_past_its_flipped_tokens(pick):
    right = judged(decoding(PICKS[pick]), precise())
    assert (right.findings, caveats(right)) == ([], set())
    assert right.ties.admitted
    (logits,) = (each.output for each in right.measured)
    assert (logits.shape, logits.noise is None) == ((12, 64, 200), False)


@pytest.mark.parametrize("pick", PICKS)
def test_wrong_logits_fail_at_the_last_step_too(pick):
    calls = []

    def late(logits):
        calls.append(None)
        return logits + 0.25 if len(calls) % 12 == 0 else logits  # which changes no token

    found = judged(decoding(PICKS[pick]), precise(late))
    assert first(found, "kind", "path") == ("values", "forward() from step 1")
    assert found.measured[0].output.worst[0] == 11


def test_a_variant_that_changes_the_pipelines_own_choice_fails():
    class Picker(Recurrent):
        def pick(self, logits):
            return logits.argmax(-1)

    def build(model, example):
        twin = precise()(model, example)
        twin.pick = lambda logits: logits.topk(2).indices[:, 1]
        return twin

    declared = declare(
        lambda: Picker().bfloat16(),
        lambda: [torch.randint(200, (64, 4))],
        run=lambda self, model, tokens: model.pick(model(tokens)),
    )
    assert not judged(declared, precise()).findings
    assert kinds(judged(declared, build)) == {("error", "values")}


def picture(self, model, x):
    return Image.fromarray((model(x).float().sigmoid().numpy() * 255).round().astype("uint8"))


def test_pixels_that_numpy_rounds_are_judged_by_the_values_before_them():
    declared = scored(lambda y: y, rows=256, run=picture)
    right = judged(declared, precise())
    assert (right.findings, caveats(right)) == ([], set())
    assert right.ties.admitted
    assert kinds(judged(declared, precise(lambda y: y - 0.02))) == {("error", "values")}


def test_errors_that_add_up_over_the_steps_show_behind_a_rounding():
    def run(self, model, x):
        x = x.float()
        for step in range(50):
            x = x + 0.02 * torch.cat([y := model((x + step).sin().bfloat16()).float(), y[:, :13]], 1)
        return x, (x * 8).round().long()

    declared = scored(lambda y: y, rows=256, run=run)
    assert not judged(declared, precise()).findings
    assert [each.path for each in judged(declared, precise(lambda y: y + 0.0015)).failures] == ["output[0]"]


@pytest.mark.parametrize(("bias", "gain", "passes"), [(1e-7, 8, True), (1e-7, 100, False), (3e-7, 0, False)])
def test_steps_that_a_sampler_drives_a_little_apart_are_judged_one_by_one(bias, gain, passes):
    def run(self, model, x):
        return int(model(x + gain * model(x).double().mean().float()).isfinite().all())

    found = judged(declare(nn.Tanh, lambda: [torch.randn(64, 16)], run=run), planted(lambda f, x: f(x) + bias))
    assert kinds(found) == (set() if passes else {("error", "values")})


def test_constant_tokens_are_no_blank_output_where_their_logits_are_judged():
    declared = scored(lambda y: y + 9 * (torch.arange(19) == 3), run=lambda self, model, x: model(x).argmax(-1))
    assert caveats(judged(declared, precise())) == set()


def test_results_that_cannot_be_paired_leave_a_caveat():
    def hooked():
        model = Recurrent()
        model.register_forward_hook(lambda module, args, logits: logits / 2)
        return model

    declared = declare(hooked, lambda: [torch.randint(200, (8, 4))], run=lambda self, model, x: model(x).argmax(-1))
    found = judged(declared, traced)
    assert (found.findings, caveats(found)) == ([], {"discrete_outputs", "state_dict_changed"})


def llama():
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=300, initializer_range=0.1, **sizes))


def t5():
    sizes = {"d_model": 32, "d_ff": 64, "d_kv": 16, "num_layers": 1, "num_heads": 2}
    return T5ForConditionalGeneration(T5Config(vocab_size=300, decoder_start_token_id=0, **sizes))


def generating(make, target="forward", **options):
    def run(self, model, ids):
        return model.generate(
            ids, max_new_tokens=8, min_new_tokens=8, cache_implementation="static", disable_compile=True, **options
        )

    return declare(lambda: make().bfloat16().eval(), lambda: [torch.randint(3, 300, (24, 5))], run=run, target=target)


def rounding_elsewhere(gain):
    """The logits in fp32 from the same hidden state, which flips their ties."""

    def build(model, example):
        def head(hidden):
            return (hidden.float() @ model.lm_head.weight.float().T * gain * 1.001).bfloat16()

        return inductor(backend="eager")(stand_in(model, "lm_head", lambda _: head), example)

    return build


@pytest.mark.parametrize(
    ("make", "target", "options"),
    [(llama, "forward", {}), (llama, "forward", {"num_beams": 2}), (t5, ("encoder", "forward"), {"do_sample": True})],
    ids=["greedy", "beams", "encoder-decoder, sampled"],
)
def test_generate_with_a_static_cache_keeps_its_golden(make, target, options):
    declared = generating(make, target, **options)
    right = judged(declared, rounding_elsewhere(1))
    assert (right.findings, caveats(right)) == ([], set())
    assert right.ties.admitted or options.get("do_sample")
    wrong = judged(declared, rounding_elsewhere(1.04))
    assert first(wrong, "kind", "path") == ("values", f"forward()['logits'] from step {1 if make is llama else 2}")
