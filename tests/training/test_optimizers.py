"""Each optimizer equals its reference implementation in one process, whatever the layout."""

from collections import Counter
from functools import partial

import prodigyopt
import pytest
import torch
import transformers
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import shardtrain
from shardtrain import ShardtrainError
from shardtrain.distributed.world import join
from shardtrain.methods.method import LearningSettings
from shardtrain.optim import muon
from shardtrain.optim.lists import in_lists
from shardtrain.optim.optimizer import Optimizer, Parameter
from shardtrain.optim.registry import OPTIMIZERS
from shardtrain.sharding.data_parallel import Sharded
from shardtrain.sharding.fsdp.shard_group import ShardGroup
from shardtrain.sharding.replicas.share import ReplicaShare
from shardtrain.sharding.shards import gathered, local_rows
from shardtrain.sharding.weights.lazy import LazyTensor
from shardtrain.training.setup.settings import resolve_config
from shardtrain.utils.log import show_messages
from tests.config.test_parsing import settings_of
from tests.support import emulated_gpu
from tests.support.ranks import Job, on_ranks
from tests.support.runs import assert_same_training, column, stored, stored_group, train
from tests.support.tiers import full

# Some rank has no rows of several of these.
SHAPES = {"wide": (7, 12), "tall": (13, 5), "few": (2, 9), "square": (8, 8), "embed": (6, 4), "bias": (5,)}
SHAPES |= {"kernel": (5, 3, 3, 2), "unused": (4, 3), "wide2": (7, 12), "wide3": (7, 12), "kernel2": (5, 3, 3, 2)}
STEPS, WARM_UP, DECAY = 40, 3, 0.05
_PRODIGY = partial(prodigyopt.Prodigy, lr=1.0, weight_decay=DECAY)
_COUPLED = {"decouple": False, "use_bias_correction": False, "safeguard_warmup": False, "beta3": 0.9}


def _muon(named):
    matrices = ("wide", "wide2", "wide3", "tall", "few", "square", "unused")
    return [
        torch.optim.Muon([named[name] for name in matrices], 0.01, DECAY, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW([named[name] for name in named if name not in matrices], 0.01, weight_decay=DECAY),
    ]


CASES = {
    "prodigy": (
        {"optimizer": "prodigy"},
        lambda named: [_PRODIGY(named.values(), use_bias_correction=True, safeguard_warmup=True)],
    ),
    "prodigy, coupled": (
        {"optimizer": "prodigy", **{f"prodigy_{name}": value for name, value in _COUPLED.items()}},
        lambda named: [_PRODIGY(named.values(), **_COUPLED)],
    ),
    "adafactor": (
        {"use_adafactor": True, "learning_rate": 0.01},
        lambda named: [
            transformers.Adafactor(named.values(), 0.01, scale_parameter=False, relative_step=False, weight_decay=DECAY)
        ],
    ),
    "muon": ({"optimizer": "muon", "learning_rate": 0.01, "mixed_precision": "bf16"}, _muon),
}


class Weights(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        for name, shape in SHAPES.items():
            self.register_parameter(name, nn.Parameter(torch.randn(shape) / 1000))


def gradient(name, step):
    """They keep a direction, so that Prodigy's step size grows, and a spike makes Adafactor clip."""
    seeds = (1000 * list(SHAPES).index(name) + n for n in (0, step + 1))
    steady, noise = (torch.randn(SHAPES[name], generator=torch.Generator().manual_seed(seed)) for seed in seeds)
    return (steady + noise / 2) * (name != "unused") * (5 if step == 9 else 1)


def trained(settings, strategy):
    world, model = join(), Weights()
    dims = world.dims(strategy, 2 if strategy == "hybrid" else None)
    if strategy != "none":
        shardtrain.shard(model, strategy=strategy, shard_group_size=2 if strategy == "hybrid" else None)
    schedule = {"lr_scheduler": "constant_with_warmup", "lr_warmup_steps": WARM_UP, "adam_weight_decay": DECAY}
    config, parallel = resolve_config(settings | schedule, None), Sharded({"m": model}, defer_sync=False)
    share, kind = ReplicaShare(parallel.parameters, dims, world), OPTIMIZERS[config.optimizer]
    learning = {"m": LearningSettings(config.learning_rate)}
    optimizer = kind(config, parallel, share, ShardGroup(dims, world), learning, STEPS)
    for step in range(STEPS):
        gradients = {name: gradient(name[2:], step)[local_rows(p)] for name, p in parallel.parameters.items()}
        optimizer.step(gradients, 1, step)
    for name, shard in parallel.shards.items():
        held = sum(tensor.nbytes for tensor in optimizer.inner.state[shard].values() if tensor.ndim)
        is_kept = name in share.names or not kind.shares_step(config)
        assert held == kind.state_bytes(config, name, shard.shape).held * is_kept
    return {name: gathered(parameter) for name, parameter in model.named_parameters()}


@pytest.fixture(scope="module")
def results():
    def work():
        calls, orthogonalized = [], muon.orthogonalized

        def counted(stack, dtype):
            calls.append(len(stack) * (stack.shape[1] <= stack.shape[2]))
            return orthogonalized(stack, dtype)

        muon.orthogonalized = counted
        found = {
            (case, layout): trained(CASES[case][0], layout) for case in CASES for layout in ("none", "full", "hybrid")
        }
        return found, sum(calls)

    return on_ranks(4, work)


@pytest.mark.parametrize("layout", ["none", "full", "hybrid"])
@pytest.mark.parametrize("case", CASES)
def test_each_equals_its_reference(results, case, layout):
    named = dict(Weights().named_parameters())
    optimizers = CASES[case][1](named)
    schedulers = [transformers.get_constant_schedule_with_warmup(each, WARM_UP) for each in optimizers]
    for step in range(STEPS):
        for name, parameter in named.items():
            parameter.grad = gradient(name, step)
        for each in (*optimizers, *schedulers):
            each.step()
    if "prodigy" in case:
        assert optimizers[0].param_groups[0]["d"] > 3e-6
    for found, _ in results:
        for name, start in Weights().named_parameters():
            moved = (named[name] - start).norm()
            assert (found[case, layout][name] - named[name]).norm() <= 1e-4 * moved + 1e-8, name


def test_each_matrix_is_orthogonalised_on_one_rank(results):
    assert sum(calls for _, calls in results) == 7 * STEPS * 3
    assert all(calls for _, calls in results)


@pytest.mark.parametrize("optimizer", [full("prodigy"), full("adafactor"), "muon"])
def test_three_ranks_equal_one_and_a_run_resumes_on_any(optimizer, base, data, tmp_path):
    settings = {"pretrained_model_name_or_path": base("flux"), "train_data_dir": data, "method": "lora"}
    settings |= {"optimizer": optimizer, "max_train_steps": 5, "checkpointing_steps": 3, "max_sequence_length": 8}
    settings |= {"prodigy": {"learning_rate": 1}, "adafactor": {"adam_epsilon": None}}.get(optimizer, {})
    three, one, again = (tmp_path / name for name in ("three", "one", "again"))
    resumed = {"resume_from_checkpoint": three / "checkpoint-3"}
    train({**settings, "output_dir": three}, ranks=3)
    train({**settings, "output_dir": one, "train_batch_size": 6, "sharding_strategy": "none", "shard_frozen": "off"}, 1)
    train(
        {
            **settings,
            **resumed,
            "output_dir": again,
            "train_batch_size": 3,
            "sharding_strategy": "none",
            "shard_frozen": "off",
        }
    )
    for run in (three, again):
        ends = (stored_group(path) for path in (run / "checkpoint-5", one / "checkpoint-5", one / "checkpoint-3"))
        assert_same_training(*ends, tolerance=1e-2)
        assert stored(run / "checkpoint-5").keys() == stored(one / "checkpoint-5").keys()


class Packaged(Optimizer):
    """A plug-in around an optimizer of torch's."""

    name = "packaged"
    like_weights, scalars, is_elementwise = ("exp_avg", "exp_avg_sq"), ("step",), True

    def build(self, groups, config):
        return torch.optim.Adam(groups)


def stepped(kind, stored=None):
    world = join()
    parallel = Sharded({"m": Weights().to(world.device)}, defer_sync=False)
    dims = world.dims("none", None)
    share, group = ReplicaShare(parallel.parameters, dims, world), ShardGroup(dims, world)
    optimizer = kind(resolve_config({}, None), parallel, share, group, {"m": LearningSettings(0.01)}, STEPS)
    optimizer.restore(stored or {})
    for step in range(2):
        optimizer.step({name: torch.ones_like(shard) for name, shard in parallel.shards.items()}, 1, step)
    return optimizer


def test_state_that_a_checkpoint_would_lose_is_named_at_once():
    def work():
        show_messages()
        for change, message in (
            ({"other": torch.zeros(())}, 'keeps "other", but does not declare it'),
            ({"step": 1}, r'"step" .* must be an fp32 tensor of the shape \[\], and is of the type int'),
            ({"exp_avg": torch.zeros(7)}, r"shape \[7, 12\], and is torch.float32 of \[7\]"),
            ({"step": torch.tensor(1)}, "and is torch.int64"),
        ):

            class Faulty(Packaged):
                def update(self, change=change):
                    self.inner.state[self.inner.param_groups[0]["params"][0]] |= change

            with pytest.raises(ShardtrainError, match=message):
                stepped(Faulty)

        class Counting(Packaged):
            def update(self):
                self.inner.param_groups[0]["k"] = self.inner.param_groups[0].get("k", 0) + 1

        stepped(Packaged)
        stepped(Counting)

    with Job(work, 1) as job:
        job.results()
        assert job.output.count("in its parameter groups") == job.output.count('changes "k"') == 1


def test_a_resumed_optimizer_of_torchs_still_counts_on_the_host():
    def work():
        emulated_gpu.install()
        parts = {name: part.rows.cpu() for name, part in stepped(Packaged).state().items()}
        stored = {name: LazyTensor.computed(rows.shape, rows.clone) for name, rows in parts.items()}
        states = stepped(Packaged, stored).inner.state.values()
        return {(each["step"].item(), each["step"].device.type, each["exp_avg"].device.type) for each in states}

    assert on_ranks(1, work) == [{(4, "cpu", "cuda")}]


def test_prodigys_flags_are_checked_only_where_they_act(capsys):
    show_messages()
    flags = ["--prodigy_beta3", "None", "--prodigy-decouple", "false"]
    assert resolve_config(settings_of(*flags), None).optimizer == "adamw"
    assert "--prodigy_beta3 is for --optimizer prodigy" in capsys.readouterr().err
    with pytest.raises(ShardtrainError, match='--prodigy_beta3: "None" is not a number'):
        resolve_config(settings_of(*flags, "--optimizer", "Prodigy"), None)
    with pytest.raises(ShardtrainError, match="--use_adafactor means --optimizer adafactor, not muon"):
        resolve_config(settings_of("--use_adafactor", "--optimizer", "muon"), None)


def test_a_step_for_256_tensors_launches_under_200_operations():
    """The tensors are those of 16 transformer blocks. Muon's matrix products are counted apart."""
    shapes = [(32, 32), (32,)] * 4 + [(128, 32), (128,), (32, 128), (32,), (192, 32), (192,), (8,), (8,)]

    class Launches(TorchDispatchMode):
        def __init__(self):
            super().__init__()
            self.counts = Counter()

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            self.counts["products" if "bmm" in func.__name__ else "others"] += not func.is_view
            return func(*args, **(kwargs or {}))

    def count(name):
        world, model = join(), nn.ParameterList(torch.randn(shape) for shape in shapes * 16)
        config, parallel = resolve_config({"optimizer": name}, None), Sharded({"m": model}, defer_sync=False)
        dims = world.dims("none", None)
        share, learning = ReplicaShare(parallel.parameters, dims, world), {"m": LearningSettings(1e-3)}
        optimizer = OPTIMIZERS[name](config, parallel, share, ShardGroup(dims, world), learning, 2)
        for step in range(2):
            gradients = {key: torch.randn_like(shard) for key, shard in parallel.shards.items()}
            with Launches() as launches:
                optimizer.step(gradients, 0.5, step)
        return launches.counts

    (counts,) = on_ranks(1, lambda: {name: count(name) for name in ("prodigy", "adafactor", "muon")})
    print(counts)
    assert all(0 < each["others"] < 200 for each in counts.values())
    assert counts["muon"]["products"] == 4 * 5 * 3, "three in each of five iterations, for each of four shapes"


def test_a_list_that_one_rank_puts_together_stays_small_however_large_the_model():
    group, shape = {}, torch.Size([3072, 3072])
    matrices = [Parameter(str(number), shape, None, None, {}, group) for number in range(1000)]
    assert max(map(len, in_lists(matrices, by_shape=True, whole_on=1))) * shape.numel() < 80e6
    assert list(map(len, in_lists(matrices[:8], by_shape=True, whole_on=4))) == [2] * 4


@pytest.mark.full
def test_prodigy_logs_the_step_size_that_its_checkpoint_holds(job):
    settings = {"optimizer": "prodigy", "learning_rate": 30, "adam_epsilon": 1e-8}
    train({**job, **settings, "max_train_steps": 13, "checkpointing_steps": 12})
    (held,) = (
        value for name, value in stored(job["output_dir"] / "checkpoint-12").items() if name.endswith("distance")
    )
    sizes = column(job["output_dir"], "prodigy_step_size")
    assert [sizes[0], sizes[12]] == pytest.approx([1e-6, held.item()])
    assert sizes[12] > 1.5 * sizes[0]
