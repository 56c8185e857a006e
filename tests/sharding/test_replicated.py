"""Data parallelism without FSDP."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, strategies
from torch import nn

from shardtrain.distributed import host_buffers
from shardtrain.distributed.world import join
from shardtrain.sharding.replicas.replicated import Replicated
from shardtrain.sharding.replicas.share import assign_owners
from tests.support.ranks import on_ranks


def network():
    torch.manual_seed(0)
    # Registered out of order, as a UNet's middle block is, and with a layer that is never called.
    return nn.ModuleDict({name: nn.Linear(8, 8) for name in ("a", "c", "b", "unused", "d", "e", "f", "g")})


def loss_of(model, seed, dtype, on_first_layers_gradient=lambda gradient: None):
    values = model["a"](torch.randn(2, 8, generator=torch.Generator().manual_seed(seed)).to(dtype))
    values.register_hook(on_first_layers_gradient)
    for name in "bcdefg":
        values = model[name](values.tanh())
    return values.float().square().mean()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_gradients_are_averaged_in_fp32_while_the_backward_pass_runs(dtype):
    def work():
        world, model, events = join(), network(), []
        parallel, all_reduce = Replicated({"net": model}, dtype, world), dist.all_reduce
        dist.all_reduce = lambda tensor, *args, **kwargs: (
            events.append(tensor.dtype),
            all_reduce(tensor, *args, **kwargs),
        )[1]
        for _ in range(2):
            events.clear()
            seeds = (world.rank, world.rank + 2)
            parallel.accumulate_gradients(
                [partial(loss_of, model, seed, dtype, lambda _: events.append("nearly done")) for seed in seeds]
            )
            gradients = parallel.take_gradients()
        return gradients, list(events), {parameter.dtype for parameter in model.parameters()}

    plain = network().to(dtype)
    each = [
        torch.autograd.grad(loss_of(plain, seed, dtype), list(plain.parameters()), materialize_grads=True)
        for seed in range(4)
    ]
    expected = {
        f"net.{name}": sum(terms[index].float() for terms in each) / 2
        for index, (name, _) in enumerate(plain.named_parameters())
    }
    for gradients, events, stored_dtypes in on_ranks(2, work):
        torch.testing.assert_close(gradients, expected)
        assert stored_dtypes == {torch.float32}
        # Nothing is reduced in the first pass, and something is before the second has ended.
        assert events[0] == "nearly done" != events[1]
        assert "nearly done" in events[2:]
        assert set(events) == {"nearly done", torch.float32}


@given(strategies.lists(strategies.integers(1, 1000), min_size=1), strategies.integers(1, 9))
def test_replicas_shares_differ_by_at_most_one_tensor(sizes, replicas):
    owners = assign_owners(dict(enumerate(sizes)), replicas)
    loads = [sum(size for index, size in enumerate(sizes) if owners[index] == replica) for replica in range(replicas)]
    assert sum(loads) == sum(sizes)
    assert max(loads) - min(loads) <= max(sizes)


def test_host_buffers_are_disjoint_and_waste_little_when_each_block_is_rounded_to_a_power_of_two():
    like = {
        index: torch.empty(3 + 7 * index, 33, dtype=(torch.float32, torch.uint8)[index % 2]) for index in range(100)
    }
    buffers = host_buffers.host_buffers(
        {**like, "empty": torch.empty(0), "scalar": torch.empty(())}, torch.device("cpu")
    )
    for index in like:
        buffers[index].fill_(index)
    assert all(torch.equal(buffers[index], torch.full_like(tensor, index)) for index, tensor in like.items())
    blocks = {buffer.untyped_storage() for buffer in buffers.values()}
    assert sum(1 << (block.nbytes() - 1).bit_length() for block in blocks) < 1.05 * sum(t.nbytes for t in like.values())
