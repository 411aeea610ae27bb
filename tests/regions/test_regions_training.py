"""Regions under FSDP2, and on the reference system."""

import pytest
import torch
from regions_toys import Block, Stack, inner, patched, sample
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.testing import assert_close

from fixtures.training.model import checkpointed_wan, one_rank, shard
from fixtures.training.steps import batches, train_step
from torchqual import DeclarationError, regions
from torchqual._util.tree import plain_tensor

CPU = torch.device("cpu")


@pytest.fixture(scope="module", autouse=True)
def group():
    with one_rank(CPU):
        yield


def grads(model):
    return [plain_tensor(parameter.grad) for parameter in model.parameters()]


@pytest.mark.parametrize("scope", ["block", "feed_forward"])
def test_sharded_wan_trains_as_the_plain_one_does_on_one_graph(scope):
    eager = checkpointed_wan("smoke", CPU, torch.float32)
    model = shard(checkpointed_wan("smoke", CPU, torch.float32), CPU)
    start = eager.proj_out.weight.clone()
    with regions("blocks", scope=scope, backend="aot_eager").install(model) as handle:
        for batch in batches("smoke", CPU, torch.float32):
            assert_close(train_step(model, **batch), train_step(eager, **batch))
            assert_close(grads(model), grads(eager), rtol=1e-4, atol=1e-7)
        assert handle.graphs == 1
    assert [handle.diagnostics.count("attempted", phase=phase) for phase in ("forward", "recompute")] == [6, 6]
    assert not torch.equal(eager.proj_out.weight, start)


def test_sharded_blocks_that_differ_do_not_share_a_graph():
    class Signed(Block):
        negate = False

        def forward(self, x):
            return -self.ffn(x) if self.negate else self.ffn(x)

    model, eager = Stack(Signed), Stack(Signed)
    inner(model, 1).negate = inner(eager, 1).negate = True
    handle = regions("blocks", backend="eager").install(shard(model, CPU))
    assert_close(model(sample(3)), eager(sample(3)))
    assert handle.graphs == 2


def test_sharding_inside_a_region_is_refused():
    model = Stack()
    fully_shard(inner(model, 1).ffn[0], mesh=init_device_mesh("cpu", (1,)))
    with pytest.raises(DeclarationError, match=r"blocks\.1\.ffn\.0 is sharded on its own inside blocks\.1"):
        regions("blocks").install(model)
    assert patched(model) == []
