"""A tensor subclass of a user's, whose product has a factor that no graph shows."""

import torch

FACTOR = 2


class Scaled(torch.Tensor):
    def __new__(cls, inner):
        return torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)

    def __init__(self, inner):
        self.inner = inner

    def __repr__(self):  # torch 2.11 prints it while tracing
        return "Scaled"

    def __tensor_flatten__(self):
        return ["inner"], None

    @classmethod
    def __tensor_unflatten__(cls, tensors, *_):
        return cls(tensors["inner"])

    @classmethod
    def __torch_dispatch__(cls, func, types, args, kwargs=None):
        result = func(*(each.inner if isinstance(each, cls) else each for each in args), **(kwargs or {}))
        return FACTOR * result if func is torch.ops.aten.mm.default else cls(result)
