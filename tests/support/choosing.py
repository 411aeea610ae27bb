"""bf16 models that make discrete choices, and a correct variant that rounds elsewhere without a real compile."""

import copy

import torch
from torch import distributions, nn
from trials import declare

from torchqual._util.tree import map_tensors
from torchqual.declare.target import stand_in


class Scored(nn.Module):
    """`choose` is given the scores of a small network."""

    def __init__(self, choose, width=19):
        super().__init__()
        self.scores = nn.Sequential(nn.Linear(32, 64), nn.SiLU(), nn.LayerNorm(64), nn.Linear(64, width))
        self.choose = choose

    def forward(self, x):
        return self.choose(self.scores(x))


def scored(choose, rows=2048, width=19, calls=1, **members):
    return declare(
        lambda: Scored(choose, width).bfloat16(),
        lambda: [torch.randn(rows, 32).bfloat16() for _ in range(calls)],
        **members,
    )


def narrow(tree):
    return map_tensors(lambda each: each.bfloat16() if each.is_floating_point() else each, tree)


def wide(tree):
    return map_tensors(lambda each: each.float() if each.is_floating_point() else each, tree)


def precise(fault=lambda result: result, change=lambda model: None):
    """Keeps fp32 between operators, as a fused kernel does. `change` spoils the model, and `fault` its result."""

    def build(model, example):
        twin = copy.deepcopy(model).float()
        with torch.no_grad():
            change(twin)
        compiled = torch.compile(twin.forward, backend="eager")
        return stand_in(model, "forward", lambda _: lambda *args: fault(narrow(compiled(*wide(args)))))

    return build


class Experts(nn.Module):
    """Each token goes through two of eight experts, and then sees the others."""

    def __init__(self, width=32):
        super().__init__()
        self.norm, self.router = nn.RMSNorm(width), nn.Linear(width, 8, bias=False)
        self.experts = nn.Parameter(torch.randn(8, width, width) / width**0.5)

    def forward(self, x):
        hidden = self.norm(x.tanh() * 1.7 + x.mean(0))
        weights, chosen = self.router(hidden).softmax(-1).topk(2)
        every = (hidden @ self.experts).transpose(0, 1)
        return x + (every.gather(1, chosen[..., None].expand(-1, -1, x.shape[1])) * weights[..., None]).sum(1)


def experts(**members):
    return declare(
        lambda: nn.Sequential(Experts(), Experts()).bfloat16(), lambda: [torch.randn(512, 32).bfloat16()], **members
    )


@torch.library.custom_op("toys::nms", mutates_args=())
def nms(boxes: torch.Tensor, scores: torch.Tensor, limit: float) -> torch.Tensor:
    """As torchvision's."""
    boxes, kept = boxes.float(), []
    sides = torch.minimum(boxes[:, None, 2:], boxes[:, 2:]) - torch.maximum(boxes[:, None, :2], boxes[:, :2])
    shared, areas = sides.clamp_min(0).prod(-1), (boxes[:, 2:] - boxes[:, :2]).prod(-1)
    over = (shared / (areas[:, None] + areas - shared) > limit).tolist()
    for index in scores.argsort(descending=True, stable=True).tolist():
        if not any(over[index][other] for other in kept):
            kept.append(index)
    return torch.tensor(kept)


@nms.register_fake
def _(boxes, scores, limit):
    return boxes.new_empty(torch.library.get_ctx().new_dynamic_size(), dtype=torch.long)


def boxes_of(y):
    corners = y[:, :2].sigmoid() * 100
    return torch.cat([corners, corners + 10 + y[:, 2:4].sigmoid() * 10], 1), y[:, 4].sigmoid()


def top_p(logits):
    """Its threshold is fused into three kernels, and bf16 cannot hold it."""
    ordered, ids = logits.sort(-1, descending=True)
    share = ordered.softmax(-1)
    kept = ordered.masked_fill(share.cumsum(-1) - share > 0.9, -torch.inf)
    return ids.gather(-1, torch.multinomial(kept.softmax(-1), 1))


def samples(y):
    policy = distributions.Categorical(probs=(3 * y).softmax(-1), validate_args=False)
    action = policy.sample()
    return {
        "token": top_p(4.3 * y),
        "action": action,
        "log_prob": policy.log_prob(action),
        "spikes": distributions.Bernoulli(logits=y, validate_args=False).sample((2,)),
        "mask": torch.empty_like(y).bernoulli_(y.sigmoid()),
        "photons": torch.poisson(y.exp()),
        "wait": distributions.Gamma(y.float().exp(), 2.0, validate_args=False).sample(),
    }


class Spike(torch.autograd.Function):
    @staticmethod
    def forward(context, x, window):
        context.save_for_backward(x)
        context.window = window
        return (x > 0.2).to(x)

    @staticmethod
    def backward(context, gradient):
        return gradient * (context.saved_tensors[0].abs() < context.window), None


def spiking(current, window=0.5):
    potential, spikes = torch.zeros_like(current), 0
    for _ in range(4):
        potential = 0.8 * potential + current
        fired = Spike.apply(potential, window)
        potential, spikes = potential * (1 - fired), spikes + fired
    return spikes


def rounding_otherwise(model):
    """For `precise`: each layer is as noisy as in eager, but independently of it."""
    for layer in model.scores:
        layer.register_forward_hook(lambda _, __, y: (y * 1.37).bfloat16().float() / 1.37)
