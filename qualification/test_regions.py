"""Regional compilation of checkpointed Wan blocks: the loss and every gradient, step after step."""

from typing import Any

import torch

from fixtures.training.model import checkpointed_wan, shard
from fixtures.training.steps import batches, train_step
from torchqual import Hardware, Qualification, Variant, regions


class WanTraining(Qualification):
    gradients = True

    def model(self, device: torch.device) -> Any:
        return checkpointed_wan(self.options["size"], device)

    def inputs(self, device: torch.device) -> list[Any]:
        return batches(self.options["size"], device)

    def run(self, model: Any, *args: Any, **batch: Any) -> torch.Tensor:
        return train_step(model, **batch)


# With a limit of one, any block or sequence length that needs a graph of its own is an error.
class WanRegions(WanTraining):
    variants = {
        "block": regions("blocks", recompile_limit=1, eager_division=True),
        "feed_forward_graphs": regions("blocks", scope="feed_forward", recompile_limit=1, cuda_graphs=True),
    }


class ShardedWanRegions(WanTraining):
    ranks = None if torch.cuda.device_count() == 1 else 2  # two ranks cannot share a GPU
    variants = {
        "feed_forward": regions("blocks", scope="feed_forward", recompile_limit=1),
        "block": Variant(regions("blocks", recompile_limit=1), needs=Hardware("cuda")),  # for its build time only
    }

    def model(self, device: torch.device) -> Any:
        return shard(super().model(device), device)

    def golden(self, device: torch.device) -> Any:
        """Unsharded, which gives the same gradients, since every rank has the same batches."""
        return super().model(device)
