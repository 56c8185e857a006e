"""A run whose samples are divided among ranks trains what one process does, and is planned rightly."""

import re
import shutil
from contextlib import contextmanager

import pytest

from shardtrain import ShardtrainError
from shardtrain.config.batch_size import BatchSplit, batch_splits
from shardtrain.planning.auto import choose_layout, predictions
from shardtrain.planning.job import Cluster
from shardtrain.training.hooks import add_update_hook
from shardtrain.training.setup.settings import resolve_config
from tests.planning.test_plan import GIB, estimator_for
from tests.support import models
from tests.support.heap import Heap
from tests.support.pairs import ALL_PAIRS, pair_settings, validation_settings
from tests.support.runs import COMMON, assert_same_training, column, refused, stored_group, train
from tests.support.tiers import tiered_pairs
from tests.support.traffic import Traffic
from tests.test_emulated_gpu import emulate

WHOLE = {"sharding_strategy": "none", "shard_frozen": "off"}
DIVISIBLE = [pair for pair in ALL_PAIRS if pair[0].split("_")[0] not in ("sd", "sdxl", "sana", "unconditional")]
DIVISIBLE.remove(("flux_union", "controlnet"))


@pytest.mark.parametrize(
    "pair", tiered_pairs(quick=["flux-controlnet"], also=["wan_i2v_low-lora", "wan_vace-full"], among=DIVISIBLE)
)
def test_it_equals_one_process_and_resumes_at_another_size(pair, base, data, tmp_path):
    settings = {**pair_settings(*pair, base, data), "checkpointing_steps": 1, "global_batch_size": 2}
    settings |= {"train_batch_size": None, "validation_samples": 1}
    one, four, two = (tmp_path / name for name in ("one", "four", "two"))
    train({**settings, **WHOLE, "output_dir": one}, ranks=1)
    # With more ranks than samples, nothing but dividing them is possible.
    validation = {} if pair[0].startswith("qwen_image_edit") else validation_settings(*pair, data)
    divided = {"recompute": "full", "validation_mode": "sharded", "output_dir": four}
    assert "--context_parallel_size 2" in train({**settings, **validation, **divided}, ranks=4)
    shutil.copytree(one / "checkpoint-1", two / "checkpoint-1")
    train({**settings, **WHOLE, "context_parallel_size": 2, "resume_from_checkpoint": "latest", "output_dir": two})
    train({**settings, "resume_from_checkpoint": four / "checkpoint-2", "output_dir": tmp_path / "back"}, ranks=1)

    assert column(four, "loss") == pytest.approx(column(one, "loss"), rel=1e-4)
    expected, start = (stored_group(one / f"checkpoint-{step}") for step in (3, 1))
    for run in (four, two, tmp_path / "back"):
        assert_same_training(stored_group(run / "checkpoint-3"), expected, start)


@pytest.mark.full
def test_on_the_emulated_gpu_an_update_still_waits_once(base, data, tmp_path):
    settings = {**pair_settings("qwen_image", "lora", base, data), "mixed_precision": "bf16", "precompute": "on"}
    assert "on 2 x cuda" in train({**settings, "context_parallel_size": 2, "output_dir": tmp_path}, before=emulate)


@pytest.fixture(scope="module")
def long_sequence(tmp_path_factory):
    """A Flux whose activations dwarf its weights."""
    sizes = {"num_attention_heads": 4, "attention_head_dim": 32, "axes_dims_rope": (8, 12, 12)}
    folder = models.write("flux", tmp_path_factory.mktemp("long"), transformer=sizes)
    settings = {"pretrained_model_name_or_path": str(folder), "method": "lora", "max_sequence_length": 8}
    return {**COMMON, **settings, "resolution": 160, "train_batch_size": 1, "precompute": "on", "center_crop": True}


def measure_heap(rank):
    @contextmanager
    def measured(state):
        with Heap() as heap, Traffic() as traffic:
            yield
        if state.progress.step == 3 and not rank:
            print(f"\nmeasured extra {heap.most_added}\nmeasured sent {traffic.sent_bytes:.0f}")

    add_update_hook(measured)


@pytest.mark.slow
@pytest.mark.parametrize("recompute", ["off", "full"])
def test_activations_shrink_with_the_group_as_the_plan_predicts(long_sequence, recompute, tmp_path):
    data, extra = models.write_data(tmp_path / "data", count=1), {}
    for size in (1, 2, 4):
        # With whole weights, all that an update adds is activations.
        settings = {**long_sequence, **WHOLE, "resolution": 256, "context_parallel_size": size, "recompute": recompute}
        run = {"train_data_dir": data, "output_dir": tmp_path / str(size)}
        output = train({**settings, **run}, size, before=measure_heap)
        measured = {name: int(value) for name, value in re.findall(r"measured (\w+) (\d+)", output)}
        predicted = next(predictions(*estimator_for({**settings, "report_to": ()}, Cluster(size, size, GIB))))
        extra[size] = measured["extra"]
        print(
            f"{size} ranks: memory against one, and predicted over measured memory and traffic:",
            extra[size] / extra[1],
            (predicted.peak - predicted.held.resident) / extra[size],
            predicted.sent_bytes / max(1, measured["sent"]),
        )
        assert predicted.peak - predicted.held.resident == pytest.approx(extra[size], rel=0.1)
        assert predicted.sent_bytes == pytest.approx(measured["sent"], rel=0.02)
    assert extra[2] <= 0.6 * extra[1]
    assert extra[4] <= 0.35 * extra[1]


@pytest.mark.full
def test_auto_divides_samples_only_when_nothing_else_fits_and_keeps_the_global_batch(long_sequence):
    def recommended(memory):
        return choose_layout(*estimator_for({**long_sequence, "report_to": ()}, Cluster(4, 4, memory << 20)))[0].flags()

    assert "context" not in recommended(70)
    assert "--context_parallel_size 2 --train_batch_size 1 --gradient_accumulation_steps 2" in recommended(26)


def test_the_batch_flags_count_for_each_group():
    def splits(contexts, **given):
        return batch_splits(resolve_config(given, None), 8, contexts)

    assert splits([4], train_batch_size=3) == [BatchSplit(3, 1, 4)]
    assert splits([1, 2], train_batch_size=3) == [BatchSplit(3, 1, 1), BatchSplit(3, 2, 2)]
    assert splits([1, 2, 4, 8], global_batch_size=2) == [BatchSplit(1, 1, 4), BatchSplit(2, 1, 8), BatchSplit(1, 2, 8)]
    with pytest.raises(
        ShardtrainError, match="8 ranks cannot share a --global_batch_size of 3: choose a multiple of 4"
    ):
        splits([2], global_batch_size=3)


def test_a_size_that_cannot_work_is_refused_with_those_that_can(job, base):
    assert "divided. The sizes that work: 1\n" in refused({**job, "context_parallel_size": 2}, ranks=2)
    flux = {"pretrained_model_name_or_path": base("flux"), "controlnet_model_name_or_path": None}
    message = "3: it must divide both the 2 ranks and the 2 attention heads. The sizes that work: 1, 2"
    assert message in refused({**job, **flux, "context_parallel_size": 3}, ranks=2)
