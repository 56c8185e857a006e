"""`save_state` and `load_state` restore all that a loop has, or refuse."""

import logging
import shutil
from functools import partial

import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator
from diffusers.models.attention_processor import AttnProcessor2_0, IPAdapterAttnProcessor2_0
from diffusers.training_utils import EMAModel
from peft import get_peft_model
from safetensors.torch import load_file
from torch import nn
from torch.distributed.fsdp import FSDPModule

import shardtrain
from shardtrain.checkpoint.manifest import Manifest
from shardtrain.checkpoint.reader import Checkpoint
from shardtrain.checkpoint.saver import Saver
from shardtrain.distributed.world import join
from shardtrain.sharding.shards import LocalRows, gathered, local
from shardtrain.utils.log import log
from tests.library.loops import WAN, backward, lora, output, refusal, trainable, update, wan
from tests.support import models
from tests.support.ranks import Job, on_ranks
from tests.support.runs import assert_identical, assert_same_training


class Factored(torch.optim.Optimizer):
    """Its state is a mean over the rows, a mean over the columns, a count and a history."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": torch.tensor(0.1), "decay": lambda count: 1 / count, "bounds": (0.0, 1.0)})

    @torch.no_grad()
    def step(self):
        group = self.param_groups[0]
        group["lr"] = group["lr"] * 0.5
        self.state["updates"] = self.state.get("updates", 0) + 1
        for parameter in (each for each in group["params"] if each.ndim == 2):
            state, squares = self.state[parameter], parameter.grad.square()
            state["rows"] = state.get("rows", 0) + squares.mean(1, keepdim=True)
            state["columns"] = state.get("columns", 0) + gathered(squares).mean(0)
            state["count"] = state.get("count", 0) + 1
            state["history"] = [*state.get("history", []), {"sum": squares.sum(0)}]
            size = state["columns"].sum() + gathered(state["history"][0]["sum"]).sum() + self.state["updates"]
            rate = float(group["lr"] / size) * group["decay"](state["count"])
            parameter.sub_(rate * parameter.grad / (state["rows"].sqrt() + 1e-3))


class RankLocal(torch.optim.SGD):
    """Its momentum is a plain tensor of this rank's rows."""

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            state = self.state[parameter]
            state["momentum"] = state.get("momentum", 0) + local(parameter.grad)
            local(parameter).sub_(0.1 * state["momentum"])


def registered(model, optimizer, ema=None, **options):
    accelerator = Accelerator(cpu=True)
    shardtrain.register_state_hooks(accelerator, model, optimizer, ema, **options)
    return accelerator


def adapted(seed=0):
    model = wan(seed)
    model.add_adapter(lora(init_lora_weights=False))
    return model


def stored_keys(state):
    return {key.removeprefix("unet.") for key in Checkpoint(state / "unet_state").group("model").pieces}


def test_optimizers_with_any_plain_state_resume_exactly(tmp_path):
    kinds = {"factored": Factored, "local": RankLocal, "nadam": torch.optim.NAdam}

    def resume(name, **options):
        model = shardtrain.shard(wan(1), **options)
        optimizer = kinds[name](model.parameters())
        registered(model, optimizer).load_state(tmp_path / name)
        update(model, optimizer, 1)
        return shardtrain.full_state_dict(model)

    def work():
        for name, kind in kinds.items():
            model = shardtrain.shard(wan())
            optimizer = kind(model.parameters())
            accelerator = registered(model, optimizer)
            update(model, optimizer, 0)
            accelerator.save_state(tmp_path / name)
            update(model, optimizer, 1)
            expected = shardtrain.full_state_dict(model)
            assert_identical(resume(name), expected)
            if name == "factored":
                torch.testing.assert_close(resume(name, strategy="none"), expected)
        with refusal("resume on 2 ranks, sharded as before"):
            resume("local", strategy="none")

    on_ranks(2, work)


@pytest.mark.full
def test_an_ema_of_what_trains_or_of_several_models_resumes(tmp_path):
    def build(seed):
        first, second = wan(seed), wan(seed + 1)
        for model in (first, second):
            model.blocks.requires_grad_(False)
            shardtrain.shard(model)
        optimizer = torch.optim.AdamW([*trainable(second), *trainable(first)])
        ema = EMAModel(optimizer.param_groups[0]["params"], min_decay=0.5)
        accelerator = registered(first, optimizer, ema, name="first")
        with refusal("of no model that is registered"):
            accelerator.save_state(tmp_path)
        shardtrain.register_state_hooks(accelerator, second, optimizer, ema, name="second")
        return accelerator, first, optimizer, ema

    def work():
        accelerator, first, optimizer, ema = build(0)
        for seed in range(2):
            update(first, optimizer, seed)
            ema.step(optimizer.param_groups[0]["params"])
        accelerator.save_state(tmp_path)
        accelerator, _, _, resumed = build(5)
        accelerator.load_state(tmp_path)
        assert resumed.optimization_step == 2
        assert_identical(*(dict(enumerate(map(gathered, each.shadow_params))) for each in (resumed, ema)))
        assert_identical(WAN.from_pretrained(tmp_path / "second_ema").state_dict(), wan(1).state_dict())
        averaged = WAN.from_pretrained(tmp_path / "first_ema")
        assert torch.equal(averaged.proj_out.bias, gathered(ema.shadow_params[-1]))
        assert_identical(averaged.blocks.state_dict(), wan(0).blocks.state_dict())

        accelerator.save_state(tmp_path / "later")
        join().channel.on_main(
            lambda: shutil.copytree(tmp_path / "first_state", tmp_path / "later/first_state", dirs_exist_ok=True)
        )
        with refusal("of different saves"):
            accelerator.load_state(tmp_path / "later")

    on_ranks(2, work)


def test_a_frozen_base_is_left_out_only_while_the_program_can_rebuild_it(tmp_path):
    def start(seed=0):
        model = adapted(seed)
        model.register_buffer("seen", torch.zeros(8))
        optimizer = torch.optim.AdamW(trainable(shardtrain.shard(model)))
        return model, optimizer, registered(model, optimizer, EMAModel(model.parameters()))

    def work():
        model, optimizer, accelerator = start()
        update(model, optimizer)
        model.seen += 1 + dist.get_rank()
        accelerator.save_state(tmp_path / "adapter")
        assert stored_keys(tmp_path / "adapter") == {"seen", *(key for key in model.state_dict() if ".lora_" in key)}
        for folder in ("unet", "unet_ema"):
            (path,) = (tmp_path / "adapter" / folder).iterdir()
            assert "transformer.blocks.0.attn1.to_q.lora_A.weight" in load_file(path)
        resumed, _, other = start()
        other.load_state(tmp_path / "adapter")
        assert_identical(
            shardtrain.full_state_dict(resumed), shardtrain.full_state_dict(model) | {"seen": torch.ones(8)}
        )
        with refusal("trained on other base weights"):
            start(1)[2].load_state(tmp_path / "adapter")

        if dist.get_rank() == 1:
            local(model.proj_out.weight).add_(1)
        with refusal("cannot undo the changes to proj_out.weight"):
            accelerator.load_state(tmp_path / "adapter")
        accelerator.save_state(tmp_path / "whole")
        other.load_state(tmp_path / "whole")
        other.save_state(tmp_path / "again")
        assert stored_keys(tmp_path / "again") == set(model.state_dict())
        assert torch.equal(
            WAN.from_pretrained(tmp_path / "again/unet").proj_out.weight, gathered(model.proj_out.weight)
        )

    on_ranks(2, work)


def save_as_the_first_release(model, optimizer, ema, path):
    tensors = {f"model/unet.{key}": tensor for key, tensor in model.state_dict().items()}
    for (key, parameter), average in zip(model.named_parameters(), ema.shadow_params, strict=True):
        tensors[f"ema/unet.{key}"] = average
        tensors |= {f"optimizer/unet.{key}.{field}": v for field, v in optimizer.state.get(parameter, {}).items()}
    groups = [{key: value for key, value in group.items() if key != "params"} for group in optimizer.param_groups]
    manifest = Manifest(0, [], ema={"optimization_step": ema.optimization_step}, progress={"param_groups": groups})
    Saver(join(), background=False).save(path, {key: LocalRows.of(t) for key, t in tensors.items()}, manifest)


def test_a_state_of_the_first_release_loads_whole(tmp_path):
    def start(seed, rate):
        model = shardtrain.shard(get_peft_model(wan(seed), lora()))
        return model, torch.optim.AdamW(trainable(model), rate), EMAModel(model.parameters())

    def work():
        model, optimizer, ema = start(0, 0.1)
        update(model, optimizer, 0)
        ema.step(model.parameters())
        save_as_the_first_release(model, optimizer, ema, tmp_path / "unet_state")
        update(model, optimizer, 1)
        resumed, optimizer, averages = start(1, 5.0)
        registered(resumed, optimizer, averages).load_state(tmp_path)
        update(resumed, optimizer, 1)
        assert_identical(shardtrain.full_state_dict(resumed), shardtrain.full_state_dict(model))
        assert_identical(*(dict(enumerate(map(gathered, each.shadow_params))) for each in (averages, ema)))

    on_ranks(2, work)


def test_what_could_not_be_restored_is_refused(tmp_path):
    def work():
        from torchao.optim import AdamW8bit

        plain = wan()
        early_ema = EMAModel(plain.parameters())
        model = shardtrain.shard(plain)
        optimizer = torch.optim.AdamW(model.parameters())
        accelerator = registered(model, optimizer)
        for name, text in (("unet", "its own `name`"), ("unet_ema", "its own `name`"), ("a/b", "cannot name")):
            with refusal(text):
                shardtrain.register_state_hooks(accelerator, model, optimizer, name=name)
        with refusal("build it after sharding"):
            registered(model, optimizer, early_ema)
        with refusal("quantised"):
            registered(model, AdamW8bit(model.parameters()))
        with refusal("owner is of type object"):
            registered(model, torch.optim.SGD([{"params": model.parameters(), "owner": object()}]))

        update(model, optimizer)
        accelerator.save_state(tmp_path)
        before = shardtrain.full_state_dict(other := shardtrain.shard(wan(1)))
        first, *rest = other.parameters()
        with refusal("had 1 parameter groups"):
            registered(other, torch.optim.AdamW([{"params": [first]}, {"params": rest}])).load_state(tmp_path)
        with refusal("has left its parameter group"):
            registered(other, torch.optim.AdamW(rest)).load_state(tmp_path)
        assert_identical(shardtrain.full_state_dict(other), before)
        with refusal("is of another model"):
            registered(other := shardtrain.shard(adapted()), torch.optim.AdamW(trainable(other))).load_state(tmp_path)

        accelerator.prepare(optimizer)
        for action in (accelerator.save_state, accelerator.load_state):
            with refusal("accelerate would give every rank"):
                action(tmp_path)
        accelerator = Accelerator(cpu=True)
        with refusal("neither to `accelerator.prepare` nor to DDP"):
            accelerator.prepare(model)
        prepared = accelerator.prepare_model(model, evaluation_mode=True)
        with refusal("accelerate would save only"):
            shardtrain.register_state_hooks(accelerator, prepared, optimizer)

        torch.manual_seed(dist.get_rank())
        head = nn.Linear(2, 2)
        model = shardtrain.shard(wan())
        optimizer = torch.optim.SGD([*model.parameters(), *head.parameters()])
        accelerator = registered(model, optimizer)
        with refusal(r"no model that is registered with it.*\[2, 2\]"):
            update(model, optimizer)
        shardtrain.register_state_hooks(accelerator, head, optimizer, name="head")
        with refusal("differ between the ranks"):
            accelerator.save_state(tmp_path)
        optimizer = torch.optim.SGD(shardtrain.shard(head).parameters())
        registered(head, optimizer, name="head").save_state(tmp_path)
        assert_identical(load_file(tmp_path / "head/model.safetensors"), shardtrain.full_state_dict(head))

    on_ranks(2, work)


def test_accelerates_settings_are_not_dropped_in_silence():
    def work():
        log.setLevel(logging.WARNING)
        accelerator = Accelerator(cpu=True, gradient_accumulation_steps=4, mixed_precision="bf16")
        model = shardtrain.shard(wan())
        optimizer = torch.optim.AdamW(model.parameters())
        shardtrain.register_state_hooks(accelerator, model, optimizer)
        with shardtrain.summon_full_params(model) as plain:
            assert not plain._forward_pre_hooks
            assert not plain._forward_hooks
        with accelerator.accumulate(model), refusal("only `if accelerator.sync_gradients`"):
            update(model, optimizer)
        backward(model)

        # accelerate makes this scaler for fp16, but not on the CPU.
        accelerator.scaler, accelerator.sync_gradients = torch.amp.GradScaler("cpu"), True
        accelerator.backward(output(model).mean())
        with refusal("has scaled the loss"):
            optimizer.step()
        accelerator.scaler.step(optimizer)
        assert {int(state["step"]) for state in optimizer.state.values()} == {1}

    with Job(work, 2) as job:
        job.results()
        assert job.output.count('"unet" computes in fp32') == 1


class WithImagePrompt(nn.Module):
    """As in IP-Adapter's script, the processors are held twice: by the UNet, and by a list of what trains."""

    def __init__(self, seed, list_first):
        super().__init__()
        torch.manual_seed(seed)
        unet = models.unet().requires_grad_(False)
        widths = {name: unet.get_submodule(name.removesuffix(".processor")).inner_dim for name in unet.attn_processors}
        unet.set_attn_processor(
            {
                name: IPAdapterAttnProcessor2_0(width, models.WIDTH) if "attn2" in name else AttnProcessor2_0()
                for name, width in widths.items()
            }
        )
        adapters = nn.ModuleList(each for each in unet.attn_processors.values() if isinstance(each, nn.Module))
        parts = {"unet": unet, "projection": nn.Linear(3, models.WIDTH), "adapters": adapters}
        for name in sorted(parts, reverse=not list_first):
            self.add_module(name, parts[name])

    def forward(self, seed):
        draw = partial(torch.randn, generator=torch.Generator().manual_seed(seed))
        context = draw(1, 3, models.WIDTH), [self.projection(draw(1, 1, 4, 3))]
        return self.unet(draw(1, 4, 8, 8), 5, context).sample.square().mean()


@pytest.mark.full
@pytest.mark.parametrize("list_first", [False, True])
def test_a_wrapper_that_holds_a_unets_processors_twice_trains_saves_and_gathers(tmp_path, list_first):
    def trained(model, optimizer, *seeds):
        (sum(map(model, seeds)) / len(seeds)).backward()
        optimizer.step()
        optimizer.zero_grad()

    def work():
        model = shardtrain.shard(WithImagePrompt(0, list_first))
        assert isinstance(model.unet.mid_block, FSDPModule), "the blocks are still units"
        optimizer = torch.optim.SGD(trainable(model), 1.0, momentum=0.9)
        trained(model, optimizer, dist.get_rank())
        registered(model, optimizer).save_state(tmp_path)
        model = shardtrain.shard(WithImagePrompt(0, list_first))
        optimizer = torch.optim.SGD(trainable(model), 1.0, momentum=0.9)
        registered(model, optimizer).load_state(tmp_path)
        trained(model, optimizer, 2 + dist.get_rank())
        with shardtrain.summon_full_params(model) as whole:
            loss = whole(7).item()
        return shardtrain.full_state_dict(model), loss

    (found, loss), plain = on_ranks(2, work)[0], WithImagePrompt(0, list_first)
    optimizer = torch.optim.SGD(trainable(plain), 1.0, momentum=0.9)
    trained(plain, optimizer, 0, 1)
    saved = Checkpoint(next(tmp_path.glob("*_state"))).group("model")
    assert len(saved.pieces) >= len(trainable(plain))
    trained(plain, optimizer, 2, 3)
    assert_same_training(found, plain.state_dict(), WithImagePrompt(0, list_first).state_dict())
    assert loss == pytest.approx(plain(7).item(), rel=1e-4)
