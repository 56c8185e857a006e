"""run.yaml, given back, is the same run, and what the user set means one thing wherever it was set."""

import logging
import re
import shutil
from dataclasses import replace

import pytest
import torch
import yaml
from hypothesis import given, reject, settings
from hypothesis import strategies as st

from shardtrain import ShardtrainError
from shardtrain.cli import _parser
from shardtrain.commands.settings import read_settings
from shardtrain.config.idle import idle_settings
from shardtrain.config.options import OPTIONS
from shardtrain.config.parsing import read_yaml, recorded_settings, to_yaml
from shardtrain.data.fields import asks_for_references, caption_field, image_field, with_mask
from shardtrain.families.registry import FAMILIES
from shardtrain.plugin import Optimizer, WeightDecaySettings, register
from shardtrain.training.setup.settings import foreign_settings, methods_for, resolve_config
from shardtrain.training.setup.sources import source_configs
from shardtrain.utils.log import log
from tests.data.colours import jsonl, png, write
from tests.support.ranks import on_ranks
from tests.support.runs import refused, train
from tests.test_docs import ROOT

# These name components, or are about one start and not about the run.
LEFT_OUT = {"method", "optimizer", "plugin", "datasets", "hub_token", "accelerate_config", "overwrite_output_dir"}
LEFT_OUT |= {"resume_from_checkpoint", "stop_file", "train_data_dir", "jsonl_for_train", "dataset_name"}
# A draw from all settings would seldom have those that bear on each other.
ENTANGLED = [name for name, each in OPTIONS.items() if each.facts.recorded != "always" or each.facts.displaces]
ENTANGLED += ["instance_prompt", "default_caption", "bucket_list", "masked_loss", "train_batch_size", "center_crop"]
FAILING = """from shardtrain.families.sd import StableDiffusion
from shardtrain.plugin import register


@register
class Mine(StableDiffusion):
    name = "mine"
    pipelines = classmethod(lambda cls: ["MyPipeline"])

    def predict(self, models, inputs, **extra):
        text = inputs.encodings["caption"]
        return {}
"""


def values_of(name):
    option = OPTIONS[name]
    usual = {bool: [True, False], int: [1, 64], float: [0.5], str: ["64,64" if name == "bucket_list" else "a"]}
    values = [[each] if option.is_list else each for each in option.choices or usual[option.kind]]
    return st.sampled_from([*values, option.recorded(option.default)] if option.default else values)


@st.composite
def runs(draw):
    family = draw(st.sampled_from(list(FAMILIES)))
    method = draw(st.sampled_from(methods_for(family)))
    allowed = sorted(OPTIONS.keys() - foreign_settings(family, method, "supervised", "adamw").keys() - LEFT_OUT)

    def some_of(names):
        chosen = draw(st.sets(st.sampled_from(names), max_size=4))
        chosen |= draw(st.sets(st.sampled_from([name for name in names if name in ENTANGLED]), max_size=4))
        return {name: draw(values_of(name)) for name in sorted(chosen)}

    own = [name for name in allowed if OPTIONS[name].facts.per_source and name != "instance_data_dir"]
    sources = [{"train_data_dir": "a", **some_of(own)} for _ in range(draw(st.integers(0, 2)))]
    return family, {
        "method": method,
        **some_of(allowed),
        **({"datasets": sources} if sources else {"train_data_dir": "a"}),
    }


def meaning(config):
    """What a run goes by: its settings that act, and the fields that they make."""
    idle, fields = idle_settings(config), with_mask((image_field(config), caption_field(config)), config)
    acting = {name: value for name, value in config.flat().items() if OPTIONS[name].facts.recorded != "never"}
    return {name: value for name, value in acting.items() if name not in idle}, fields, asks_for_references(config)


@pytest.mark.full
@settings(max_examples=300)
@given(runs())
def test_run_yaml_resolves_to_the_same_run(tmp_path_factory, run):
    def resolved(written):
        path = tmp_path_factory.getbasetemp() / "drawn.yaml"
        path.write_text(to_yaml(written))
        config = resolve_config(read_yaml(path), family)
        sources = [own for _, own in source_configs(config, family)]
        return config, [meaning(replace(config, datasets=())), *map(meaning, sources)]

    family, chosen = run
    try:
        config, first = resolved(chosen)
    except ShardtrainError:
        reject()
    foreign = foreign_settings(family, config.method, config.algorithm, config.optimizer)
    again, second = resolved(record := recorded_settings(config, foreign))
    assert second == first
    assert recorded_settings(again, foreign) == record


def test_a_released_record_does_not_set_what_nobody_chose(tmp_path):
    record = yaml.safe_load((ROOT / "tests/released/5803ed6/lora/run.yaml").read_text())
    record |= {"masked_loss": True, "mask_column": "mask", "caption_column": "text"}
    (tmp_path / "run.yaml").write_text(to_yaml(record))
    assert not {"mask_column", "caption_column"} & read_yaml(tmp_path / "run.yaml").keys()
    (tmp_path / "run.yaml").write_text(to_yaml(record | {"cuda_graphs": "auto"}))
    assert {"mask_column", "caption_column"} <= read_yaml(tmp_path / "run.yaml").keys()


def test_a_mask_column_that_is_named_must_be_filled_even_under_its_usual_name(tmp_path):
    rows = [{"image": "a.png", "mask": "a.png", "text": "a"}, {"image": "a.png", "text": "b"}]
    check = {"train_data_dir": write(tmp_path, {"a.png": png(255), "metadata.jsonl": jsonl(rows)}), "method": "lora"}
    check |= {"masked_loss": True, "sheet": tmp_path / "out/sheet.png"}
    assert "2 of 2 samples are usable" in train(check, 1, command="check-data")
    assert "row 2: no mask" in refused(check | {"mask_column": "mask"}, command="check-data")


def test_a_lora_on_the_command_line_overrules_a_configs_rank(caplog, monkeypatch):
    monkeypatch.setattr(log, "propagate", True)
    caplog.set_level(logging.INFO, log.name)
    flags = ["train", "--config", str(ROOT / "configs/sd_lora.yaml"), "--lora_model_name_or_path", "a.safetensors"]
    assert "rank" not in read_settings(_parser().parse_args(flags))
    assert "The command line overrules rank" in caplog.text


def test_a_sources_idle_setting_gets_the_flags_warning_and_one_that_a_source_needs_gets_none(job):
    folder = str(job.pop("train_data_dir"))
    sources = [{"train_data_dir": folder, "keep_tokens": 1}, {"train_data_dir": folder, "aspect_ratio_buckets": True}]
    output = train({**job, "datasets": sources, "bucket_step": 8, "mask_column": "a", "max_train_steps": 1}, 1)
    assert [line for line in output.splitlines() if "warning" in line] == [
        "warning: source 1 of `datasets`: --keep_tokens has no effect without --shuffle_caption or "
        "--caption_tag_dropout_rate",
        "warning: --mask_column has no effect without --masked_loss",
    ]


def test_a_plugins_optimizer_can_ask_for_the_shared_settings():
    def work(shared=WeightDecaySettings):
        @register
        class Decaying(Optimizer):
            name, is_elementwise, settings_groups = "decaying", True, (shared,)
            build = staticmethod(lambda groups, config: torch.optim.SGD(groups))

        return resolve_config({"optimizer": "decaying", "adam_weight_decay": 0.3}, None).flat()["adam_weight_decay"]

    assert on_ranks(1, work) == [0.3]


@pytest.mark.parametrize("fault", ['text["absent"]', "1 / 0"])
def test_an_exception_in_a_plugins_family_names_its_file_and_line(job, tmp_path, fault):
    (plugin := tmp_path / "mine.py").write_text(FAILING.format(fault))
    index = shutil.copytree(job["pretrained_model_name_or_path"], tmp_path / "base") / "model_index.json"
    index.write_text(index.read_text().replace("StableDiffusionPipeline", "MyPipeline"))
    job |= {"pretrained_model_name_or_path": index.parent, "plugin": plugin}
    assert re.search(r'mine\.py"?, line 12', refused(job))
