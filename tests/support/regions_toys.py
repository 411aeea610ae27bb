"""Small checkpointed models for the tests of `regions`."""

import traceback
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

WIDTH = 4


@dataclass(frozen=True)
class Metadata:
    log: Any = field(default_factory=list)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.ffn = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh())

    def forward(self, x, metadata=None):
        return self.ffn(x).sin()


class Stack(nn.Module):
    def __init__(self, block=Block, depth=2, wrap=checkpoint_wrapper):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.ModuleList(wrap(block()) for _ in range(depth))

    def forward(self, x, *args, **kwargs):
        for block in self.blocks:
            x = block(x, *args, **kwargs)
        return x


def inner(model, index=0):
    return next(model.blocks[index].children())


def sample(*shape):
    return torch.randn(*shape, WIDTH, generator=torch.Generator().manual_seed(sum(shape))).requires_grad_()


def gradients(model, loss):
    return torch.autograd.grad(loss, list(model.parameters()))


def step(model, x, *args, **kwargs):
    """The loss and every gradient."""
    loss = model(x, *args, **kwargs).square().sum()
    return loss.detach(), gradients(model, loss)


@contextmanager
def forward_raises(kind, match=None):
    """On torch 2.11 a checkpoint whose forward raised stays in force for as long as the traceback holds it."""
    with pytest.raises(kind, match=match) as caught:
        yield
    traceback.clear_frames(caught.tb)


def patched(model):
    return [name for name, module in model.named_modules() if "forward" in vars(module)]


class Recorder:
    """A backend that keeps dynamo's graphs, and lists by number each one that runs."""

    def __init__(self):
        self.graphs, self.runs = [], []

    def __call__(self, graph, inputs):
        number = len(self.graphs)
        self.graphs.append(graph)

        def run(*args):
            self.runs.append(number)
            return graph(*args)

        return run
