"""Ties, draws, casts and refusals with Triton's kernels and CUDA graphs."""

import pytest
import torch
from choosing import Experts, Scored, samples, spiking
from projects import UNTIMED, qualify_afresh, write
from torch import nn
from trials import caveats, declare, kinds, trial

from torchqual import aoti, inductor
from torchqual.plugin.environment import resolve_device

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
MODELS = {
    "labels": lambda: Scored(lambda y: y.argmax(-1)),
    "ranks": lambda: Scored(lambda y: tuple(y.topk(5))),
    "pixels": lambda: Scored(lambda y: (y.sigmoid() * 255).round().to(torch.uint8).T),
    "gated": lambda: Scored(lambda y: (y.sigmoid() > 0.6) * y.exp()),
    "routed": lambda: nn.Sequential(Experts(), Experts()),
}


@pytest.fixture
def cuda():
    return resolve_device("cuda")


@pytest.mark.parametrize(
    "variant", [inductor(), inductor(mode="reduce-overhead"), aoti()], ids=["jit", "graphs", "aoti"]
)
@pytest.mark.parametrize("name", MODELS)
def test_ties_are_admitted(cuda, name, variant):
    declared = declare(lambda: MODELS[name]().to(cuda).bfloat16(), lambda: [torch.randn(4096, 32).to(cuda).bfloat16()])
    right = trial(declared, variant, cuda).judgement
    assert (right.findings, caveats(right)) == ([], set())
    assert right.ties.admitted


@pytest.mark.parametrize("variant", [inductor(), inductor(mode="reduce-overhead")], ids=["jit", "graphs"])
def test_a_sampler_is_judged_by_the_parameters_of_its_draws(cuda, variant):
    declared = declare(lambda: Scored(samples).to(cuda).bfloat16(), lambda: [torch.randn(512, 32).to(cuda).bfloat16()])
    right = trial(declared, variant, cuda).judgement
    assert (right.findings, caveats(right) - {"kernels_not_judged"}) == ([], {"random_draws"})

    def biased(model, example):
        model.scores[3].bias.data[4] += 0.06
        return variant(model, example)

    assert kinds(trial(declared, biased, cuda).judgement) == {("error", "choice")}


def test_ties_in_a_surrogate_gradient_raise_no_alarm_on_autograds_own_thread(cuda):
    declared = declare(
        lambda: Scored(spiking).to(cuda).bfloat16(), lambda: [torch.randn(200, 32).to(cuda).bfloat16()], gradients=True
    )
    assert not trial(declared, inductor(), cuda).judgement.findings


def test_training_with_dropout_in_attention_qualifies(cuda):
    def run(self, model, x):
        with torch.autocast("cuda", torch.bfloat16):
            return model(x)

    declared = declare(
        lambda: nn.TransformerEncoderLayer(64, 2, 128, batch_first=True).to(cuda),
        lambda: [torch.randn(8, 32, 64, device=cuda)],
        run=run,
        gradients=True,
    )
    right = trial(declared, inductor(), cuda).judgement
    assert not right.findings
    assert "no_golden" not in caveats(right)

    def louder(model, example):
        compiled = inductor()(model, example)
        return lambda x: (y := compiled(x)) + 0.02 * y.detach()

    assert ("error", "values") in kinds(trial(declared, louder, cuda).judgement)


def test_golden_survives_queries_that_may_see_no_key(cuda):
    def inputs():
        seen = torch.arange(128, device=cuda) >= torch.tensor([0, 100], device=cuda).view(2, 1, 1, 1)
        mask = seen & torch.ones(128, 128, dtype=torch.bool, device=cuda).tril()
        return [(*torch.randn(3, 2, 4, 128, 64, device=cuda).bfloat16(), mask)]

    declared = declare(lambda: lambda *args: nn.functional.scaled_dot_product_attention(*args) * 3, inputs)
    right = trial(declared, inductor(), cuda).judgement
    assert (right.findings, caveats(right)) == ([], set())


def test_a_cast_with_metrics_and_a_refusal_that_ends_the_context(tmp_path):
    write(
        tmp_path,
        """
        from torchqual import cast
        from torchqual.metrics import agreement, cosine, kl, psnr

        class Cast(Qualification):
            variants = {"bf16": cast(torch.bfloat16, inductor()), "fp16": cast(torch.float16, aoti())}
            metrics = [agreement(at_least=0.95), cosine(at_least=0.999), kl(at_most=1e-3), psnr(at_least=30)]

            def model(self, device):
                return nn.Sequential(nn.Embedding(100, 64), nn.GELU(), nn.Linear(64, 16)).to(device)

            def inputs(self, device):
                return [torch.randint(100, (512,), device=device)]

            def rejected(self, device):
                return [torch.full((512,), 100, device=device)]
        """,
    )
    ran = qualify_afresh(tmp_path, *UNTIMED, "--qualify-device=cuda")
    assert ran.verdicts == {"bf16": "qualified", "fp16": "qualified"}
    assert len(ran.result("bf16").metrics) == 4
