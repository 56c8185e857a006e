"""`shard`, `load_sharded` and `no_sync` match a plain model, or refuse."""

import torch
import torch.distributed as dist
import transformers
from accelerate import Accelerator
from peft import IA3Config
from safetensors.torch import load_file
from torch import nn

import shardtrain
from shardtrain.distributed.world import join
from tests.library.loops import WAN, backward, lora, output, refusal, trainable, update, wan
from tests.support.ranks import on_ranks
from tests.support.runs import assert_identical
from tests.support.traffic import Traffic


def assert_same_gradients(model, stock, seeds):
    for seed in seeds:
        (output(stock, seed).square().mean() / 2).backward()
    found, expected = (
        {name: p.grad for name, p in each.named_parameters() if p.grad is not None} for each in (model, stock)
    )
    assert expected
    torch.testing.assert_close({name: gradient.full_tensor() for name, gradient in found.items()}, expected)


def test_every_rank_gets_rank_0s_model_or_an_error():
    def build(seed):
        model = wan(seed)
        model.register_buffer("table", torch.randn(3), persistent=False)
        model.register_buffer("mask", torch.rand(9) > 0.5)
        model.proj_out.requires_grad_(False)
        return model

    def work():
        rank = join().rank
        for options in ({}, {"strategy": "none", "shard_frozen": False}):
            model = shardtrain.shard(build(rank), **options)
            assert_identical(shardtrain.full_state_dict(model), build(0).state_dict())
            assert torch.equal(model.table, build(0).table)
        convolution = nn.Conv2d(3, 4, 2).to(memory_format=torch.channels_last)
        weight = convolution.weight.detach().clone(memory_format=torch.contiguous_format)
        dist.broadcast(weight, 0)
        assert torch.equal(shardtrain.shard(convolution).weight.full_tensor(), weight)

        with refusal(r"rank 1 has weight \(\[3, 2\].* where rank 0 has weight \(\[2, 2\]"):
            shardtrain.shard(nn.Linear(2, 2 + rank))
        with refusal(r"frozen\) where rank 0 has .*trainable"):
            shardtrain.shard(nn.Linear(2, 2).requires_grad_(rank == 0))
        with refusal("strategy=none where"):
            shardtrain.shard(nn.Linear(2, 2), strategy=["full", "none"][rank])
        with refusal("wrapped by DDP"):
            shardtrain.shard(nn.parallel.DistributedDataParallel(nn.Linear(2, 2)))
        with refusal("scalar parameter, such as gate"):
            shardtrain.shard(nn.ParameterDict({"gate": torch.tensor(1.0)}))

    on_ranks(2, work)


def test_changes_after_sharding_are_followed_or_refused():
    def work():
        model = shardtrain.shard(wan())
        model.add_adapter(lora())
        with refusal("nothing synchronises .*lora_A"):
            output(model)
        with refusal("nothing synchronises .*lora_A"):
            torch.optim.SGD(trainable(model)).step()
        with torch.no_grad():
            torch.testing.assert_close(output(model), output(wan()))

        model = shardtrain.shard(wan())
        model.proj_out = nn.Linear(12, 16)
        with refusal("nothing synchronises proj_out.weight"):
            output(model)
        model = shardtrain.shard(wan())
        model.proj_out.bias = nn.Parameter(torch.zeros(16), requires_grad=False)
        with refusal("proj_out.bias was replaced"):
            output(model)
        model = shardtrain.shard(wan().requires_grad_(False), shard_frozen=False).requires_grad_(True)
        with refusal("nothing synchronises"):
            output(model)

        model = shardtrain.shard(wan().requires_grad_(False))
        output(model)
        backward(model.requires_grad_(True))
        assert_same_gradients(model, wan(), [0, 1])

        model = wan()
        model.proj_out.bfloat16()
        with refusal("several dtypes, such as .* in torch.float32 and proj_out.bias in torch.bfloat16"):
            output(shardtrain.shard(model))

    on_ranks(2, work)


def test_an_optimizer_updates_the_weights_in_use_or_is_refused():
    def work():
        model = wan()
        early = torch.optim.SGD(model.parameters(), lr=0.1)
        shardtrain.shard(model, strategy="grad_op")
        with refusal("build the optimizer after `shard`"):
            early.step()
        with refusal("build the optimizer after `shard`"):
            shardtrain.register_state_hooks(Accelerator(cpu=True), model, early)

        with torch.no_grad():
            output(model)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        backward(model)
        output(model)  # With no backward pass, which leaves gathered weights behind.
        with refusal("gathered copies"):
            torch.optim.SGD(model.parameters(), lr=0.1).step()
        optimizer.step()
        stock = wan()
        for seed in (0, 1):
            (output(stock, seed).square().mean() / 2).backward()
        torch.optim.SGD(stock.parameters(), lr=0.1).step()
        torch.testing.assert_close(output(model), output(stock))

    on_ranks(2, work)


def test_no_sync_defers_the_reduction_and_changes_no_gradient():
    def build():
        model = wan()
        model.unused = nn.ModuleList([nn.Sequential(nn.Linear(2, 2))])
        return model

    def work():
        model = shardtrain.shard(build(), strategy="none")
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        with shardtrain.no_sync(model), Traffic() as traffic:
            with shardtrain.no_sync(model):
                backward(model, 0)
            backward(model, 1)
        assert traffic.sent_bytes == 0
        with refusal("outside `no_sync`"):
            optimizer.step()
        backward(model, 2)
        assert_same_gradients(model, build(), range(6))

        model = shardtrain.shard(build(), compute_dtype=torch.bfloat16)
        with shardtrain.no_sync(model):
            backward(model, 0, torch.bfloat16)
        assert model.proj_out.weight.grad is None

        ddp = nn.parallel.DistributedDataParallel(nn.Linear(1, 1))
        with shardtrain.no_sync(ddp):
            ddp(torch.tensor([float(dist.get_rank())])).backward()
        assert ddp.module.weight.grad == dist.get_rank()

    on_ranks(2, work)


def test_frozen_dtypes_are_those_of_from_pretrained(base, tmp_path):
    wan().save_pretrained(tmp_path)
    t5 = (transformers.T5EncoderModel, base("flux") / "text_encoder_2")

    def dtypes(model):
        return {name: tensor.dtype for name, tensor in [*model.named_parameters(), *model.named_buffers()]}

    def work():
        for model_class, path in ((WAN, tmp_path), t5):
            for dtype in (torch.float16, torch.bfloat16):
                model = shardtrain.load_sharded(model_class, path, dtype=dtype, trainable=False)
                stock = model_class.from_pretrained(path, dtype=dtype)
                assert dtypes(model) == dtypes(stock)
                assert_identical(shardtrain.full_state_dict(model), stock.state_dict())
                if model_class is WAN:
                    assert torch.equal(output(model, dtype=dtype), output(stock, dtype=dtype))
        model = shardtrain.load_sharded(WAN, tmp_path, dtype=torch.bfloat16)
        backward(model, dtype=torch.bfloat16)
        assert {parameter.grad.dtype for parameter in model.parameters()} == {torch.bfloat16}
        model = shardtrain.load_sharded(
            WAN, tmp_path, trainable=False, shard_frozen=False, compute_dtype=torch.bfloat16
        )
        assert dtypes(model)["proj_out.weight"] == output(model, dtype=torch.bfloat16).dtype == torch.bfloat16
        with refusal('no argument "torch_dtype" .did you mean "dtype"'):
            shardtrain.load_sharded(WAN, tmp_path, torch_dtype=torch.bfloat16)

    on_ranks(2, work)


def test_new_adapters_start_alike_and_are_saved_whole_or_refused(base, tmp_path):
    wan().save_pretrained(tmp_path / "base")
    encoder = base("sd") / "text_encoder"

    def load(adapter, **options):
        return shardtrain.load_sharded(WAN, tmp_path / "base", adapter=adapter, **options)

    def work():
        model = load(lora(use_dora=True))
        with torch.no_grad():
            torch.testing.assert_close(output(model), output(wan()))
        stock = wan()
        stock.add_adapter(lora(use_dora=True))
        stock.load_state_dict(shardtrain.full_state_dict(model))
        backward(model)
        assert_same_gradients(model, stock, [0, 1])

        adapter = lora(target_modules=["q_proj"])
        clip = shardtrain.load_sharded(transformers.CLIPTextModel, encoder, adapter=adapter)
        stock = transformers.CLIPTextModel.from_pretrained(encoder)
        tokens = torch.tensor([[1, 2, 3]])
        torch.testing.assert_close(clip(tokens)[0], stock(tokens)[0])
        assert len(trainable(clip)) == 4

        torch.manual_seed(dist.get_rank())
        model = load(lora(init_lora_weights=False, lora_bias=True), strategy="none")
        update(model, torch.optim.SGD(trainable(model), lr=0.1))
        shardtrain.save_pretrained(model, tmp_path / "saved")
        saved = WAN.from_pretrained(tmp_path / "saved")
        saved.load_lora_adapter(load_file(tmp_path / "saved/pytorch_lora_weights.safetensors"))
        torch.testing.assert_close(output(saved), output(model))

        for adapter, text in (
            (lora(init_lora_weights="pissa"), "init_lora_weights='pissa'"),
            (lora(modules_to_save=["proj_out"]), "modules_to_save"),
            (lora(target_modules=["nowhere"]), "does not fit"),
            (IA3Config(), "For a IA3Config"),
        ):
            with refusal(text):
                load(adapter)
        model = wan()
        model.add_adapter(lora(modules_to_save=["proj_out"]))
        with refusal("no place for proj_out.modules_to_save"):
            shardtrain.save_pretrained(model, tmp_path / "lossy")

    on_ranks(2, work)
