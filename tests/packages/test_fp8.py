"""FP8 with the real torchao. A CPU has a reference `scaled_mm`, so only the two hardware checks are lifted."""

import pickle

import pytest
import torch
from torch import nn
from torch.export import Dim
from trials import CPU, declare, traced

from fixtures import video_transformer
from torchqual import (
    TUNED,
    Bounds,
    Example,
    Hardware,
    Variant,
    aoti,
    buckets,
    fp8,
    inductor,
    orientations,
    quantize_fp8,
)
from torchqual._compat.inductor import inductor_fingerprint, inductor_settings
from torchqual._compat.settings import read_settings
from torchqual._util.errors import DeclarationError
from torchqual.declare.subject import Subject
from torchqual.recipes import fp8 as recipe
from torchqual.recipes.packages.aoti import export_program, package_key
from torchqual.recipes.packages.shared_weights import WEIGHTS
from torchqual.record.reference import record_reference
from torchqual.trial.setup import Setup
from torchqual.trial.trial import run_trial

ao = pytest.importorskip("torchao.quantization")
pytestmark = pytest.mark.xdist_group("fp8")

# Before 2.13 the CPU's scaled_mm takes one scale a tensor only.
GRANULARITY = "row" if torch.__version__ >= "2.13" else "tensor"
FRAMES = {"video": {0: Dim("frames", min=3, max=21)}}
SMOKE = {"size": "smoke"}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.wide, self.odd = nn.Linear(32, 64), nn.Linear(64, 10)
        self.bfloat16().requires_grad_(False)

    def forward(self, video):
        return self.odd(self.wide(video))


def video(frames=5, size=(2, 4)):
    return torch.randn(frames, *size, 32).bfloat16()


def distance(found, wanted):
    return ((found.float() - wanted.float()).norm() / wanted.float().norm()).item()


@pytest.fixture
def any_hardware(monkeypatch):
    monkeypatch.setattr(recipe, "HARDWARE", Hardware("cpu"))
    monkeypatch.setattr(ao.quant_api, "_check_hardware_support", lambda granularity: None)
    with torch.no_grad():
        yield


def test_it_declares_its_hardware_and_budget_and_keeps_the_inner_declarations():
    budget = Bounds(relative_rms=0.03)
    variant = fp8(Variant(aoti(FRAMES, TUNED), needs=Hardware(memory_gib=40)), budget=budget)
    assert variant.needs == Hardware("cuda", (8, 9), 40)
    assert (variant.lossy.budget, variant.dynamic, variant.settings["max_autotune"]) == (budget, True, True)
    assert fp8(inductor(mode="reduce-overhead", copy_outputs=False)).reuses_outputs


def test_on_a_cpu_it_refuses_before_anything_changes():
    net = Net()
    with pytest.raises(DeclarationError, match="fp8 needs a cuda device"):
        fp8(inductor())(net, Example())
    assert type(net.wide.weight) is nn.Parameter


def test_every_layer_left_alone_is_reported_with_its_reason(any_hardware):
    model = nn.ModuleDict(
        {
            "good": nn.Linear(16, 32),
            "odd": nn.Linear(16, 10),
            "precise": nn.Linear(16, 16),
            "patches": nn.Conv3d(16, 16, 1),
            "attention": nn.MultiheadAttention(16, 1),
            "words": nn.Embedding(16, 16),
            "head": nn.Linear(16, 16),
            "computed": nn.utils.parametrizations.weight_norm(nn.Linear(16, 16)),
            "by_request": nn.Linear(16, 16),
        }
    ).bfloat16()
    model.precise.float()
    model.head.weight = model.words.weight
    report = quantize_fp8(model, skip=["by_*"])
    assert report.left_alone == {
        "odd": "16 by 10 features are not multiples of 16",
        "precise": "per-row scaling needs bfloat16, not float32",
        "patches": "not a linear layer",
        "attention.out_proj": "its owner reads the weight directly",
        "head": "its weight is tied to another layer's",
        "computed": "its weight is computed",
        "by_request": "skipped",
    }
    assert [name for name, each in model.named_parameters() if isinstance(each, ao.Float8Tensor)] == ["good.weight"]
    assert model.good.weight.qdata.dtype == torch.float8_e4m3fn
    assert str(model.fp8_report).startswith("FP8 in 1 of 8 layers. Left alone: odd (")
    assert quantize_fp8(model, skip=["by_*"]) == report


def test_no_global_setting_leaks(any_hardware):
    before = inductor_fingerprint(), read_settings()
    quantize_fp8(Net())
    assert (inductor_fingerprint(), read_settings()) == before


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: quantize_fp8(Net().float()), "nothing to quantise in Net.* needs bfloat16"),
        (lambda: quantize_fp8(Net(), skip=["narrow"]), "skip='narrow' matches no layer"),
        (lambda: fp8(aoti(), skip="wide"), "list of patterns"),
        (lambda: fp8(aoti(), granularity="block"), "'row' or 'tensor'"),
        (lambda: fp8(fp8(aoti())), "lossy step already"),
        (lambda: fp8(Variant(aoti(), needs=Hardware("cpu"))), "the variant inside needs cpu"),
    ],
)
def test_a_mistake_is_refused_by_name(mistake, message):
    with pytest.raises(DeclarationError, match=message):
        mistake()


@pytest.mark.parametrize(
    ("granularity", "dtype"),
    [(GRANULARITY, torch.bfloat16), ("tensor", torch.bfloat16), ("tensor", torch.float16), ("tensor", torch.float32)],
)
@pytest.mark.parametrize("rows", [slice(3, 9), slice(None)], ids=["some", "all"])
@pytest.mark.parametrize("zeroed", ["weight", "input"])
def test_zeros_give_what_eager_gives(any_hardware, granularity, dtype, rows, zeroed):
    net, tokens = Net().to(dtype), torch.randn(16, 32).to(dtype)
    {"weight": net.wide.weight, "input": tokens}[zeroed][rows] = 0
    wanted = net(tokens)
    quantize_fp8(net, granularity=granularity)
    assert distance(net(tokens), wanted) < recipe.BUDGET.relative_rms


def test_a_row_of_small_values_keeps_its_precision(any_hardware):
    layer = nn.Sequential(nn.Linear(32, 64, bias=False)).bfloat16()
    tokens = torch.randn(16, 32).bfloat16() * 1e-10
    wanted = layer(tokens)
    quantize_fp8(layer, granularity=GRANULARITY)
    assert distance(layer(tokens), wanted) < recipe.BUDGET.relative_rms


def test_per_tensor_scaling_of_dynamic_packages_builds_with_unsplit_reductions(any_hardware):
    def build(model, example):
        return torch._inductor.config.split_reductions

    assert fp8(Variant(build, dynamic=True), granularity="tensor")(Net(), Example()) is False
    assert fp8(Variant(build), granularity="tensor")(Net(), Example()) is True
    assert fp8(aoti(FRAMES), granularity="tensor").settings["split_reductions"] is False
    assert fp8(aoti(FRAMES, {"split_reductions": True}), granularity="tensor").settings["split_reductions"] is True


def test_per_tensor_scaling_under_torch_compile_keeps_the_mode_and_unsplits_reductions(any_hardware):
    seen = []

    def stop(graph):
        seen.append((torch._inductor.config.split_reductions, torch._inductor.config.max_autotune))
        raise InterruptedError

    variant = fp8(inductor(dynamic=True, mode="max-autotune-no-cudagraphs"), granularity="tensor")
    compiled = variant(Net(), Example())
    with inductor_settings({"pre_grad_custom_pass": stop}), pytest.raises(Exception, match="InterruptedError"):
        compiled(video())
    assert seen == [(False, True)]


def test_it_composes_with_torch_compile(any_hardware):
    quantized, clip = Net(), video()
    quantize_fp8(quantized, granularity=GRANULARITY)
    compiled = fp8(inductor(backend="aot_eager", fullgraph=True), granularity=GRANULARITY)(Net(), Example())
    assert torch.equal(compiled(clip), quantized(clip))
    assert 0.01 < distance(compiled(clip), Net()(clip)) < 0.1


@pytest.mark.skipif(torch.__version__ < "2.13", reason="older CPU packages do not compile with FP8 tensors")
def test_it_composes_with_buckets_which_share_the_fp8_weights(any_hardware):
    quantized = Net()
    quantize_fp8(quantized, granularity=GRANULARITY)
    # Where Inductor skips one rounding to bf16, another FP8 value is picked; that would hide a wrong scale.
    options = {"split_reductions": False, "emulate_precision_casts": True}
    packages = buckets(orientations("video", axes=(1, 2)), FRAMES, options)
    shipped = fp8(packages, granularity=GRANULARITY)(Net(), Example((video(),)))
    shipped = pickle.loads(pickle.dumps(shipped))
    padded = video(21, (4, 2))
    padded[10:] = 0
    for clip in (video(3), padded):
        assert distance(shipped(clip), quantized(clip)) < distance(Net()(clip), quantized(clip)) / 3
    stored = torch.load(shipped.forward.path / WEIGHTS).values()
    assert [each.dtype for each in stored if each.numel() == 32 * 64] == [torch.float8_e4m3fn]


def test_the_package_cache_tells_two_uses_of_the_same_fp8_weights_apart(any_hardware):
    dynamic, weight_only = Net(), Net()
    for net in (dynamic, weight_only):
        quantize_fp8(net, granularity=GRANULARITY)
    weight_only.wide.weight.act_quant_kwargs = None
    example = Example((video(),))
    keys = [package_key(*export_program(net, example, None), {}, example.device) for net in (dynamic, weight_only)]
    assert keys[0] != keys[1]


def test_an_unchanged_fp8_package_is_found_in_the_cache(any_hardware):
    net, example = Net(), Example((video(),))
    quantize_fp8(net, granularity=GRANULARITY)
    assert len({package_key(*export_program(net, example, None), {}, example.device) for _ in range(2)}) == 1


def test_the_tuned_preset_names_real_settings():
    before = inductor_fingerprint()
    for name, value in TUNED.items():
        with inductor_settings({name: value}):
            assert inductor_fingerprint() != before, name


def test_the_quantised_wan_transformer_samples_within_the_default_budget(any_hardware):
    (noise,) = video_transformer.requests(SMOKE, "cpu")[0]
    eager, quantized = (video_transformer.load_transformer(SMOKE, "cpu") for _ in range(2))
    report = quantize_fp8(quantized, granularity=GRANULARITY)
    assert not [name for name in report.left_alone if name.startswith("blocks.")]
    found, wanted = (video_transformer.sample(SMOKE, each, noise) for each in (quantized, eager))
    assert 0 < distance(found, wanted) < recipe.BUDGET.relative_rms


def test_golden_is_the_full_precision_model_in_further_samples_of_the_noise_too(any_hardware):
    subject, variant = Subject(declare(Net, lambda: [video()]), CPU), fp8(traced, granularity=GRANULARITY)
    full = record_reference(subject)
    reference = record_reference(subject, variant.lossy.step, full)
    assert reference.golden is full.golden
    setup = Setup.here(subject, variant, reference, full)
    assert not run_trial(setup).judgement.findings

    def noise(recorded):
        (eager,), (golden,) = (each.calls[0].outputs.tensors().values() for each in (recorded.eager, recorded.golden))
        return distance(eager, golden)

    drawn = setup.eager.noise(subject.side().calls(), subject.route, (), frozenset())[0]
    assert noise(drawn) == pytest.approx(noise(reference), rel=0.3)
    assert noise(drawn) > 5 * noise(full)


def test_variants_that_quantise_alike_have_the_same_step():
    assert fp8(aoti()).lossy.step is fp8(aoti(options=TUNED)).lossy.step is not fp8(aoti(), skip=["odd"]).lossy.step
