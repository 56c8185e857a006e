"""A method, a data field, an encoder and an optimizer can each be added from outside, and keep the promises."""

import ast
import inspect
import re
import shutil
from dataclasses import dataclass, replace
from importlib import import_module
from pathlib import Path

import pytest
import torch

from shardtrain import plugin
from shardtrain.algorithms.registry import ALGORITHMS
from shardtrain.data.fields import CAPTION, IMAGE
from shardtrain.families.registry import FAMILIES
from shardtrain.families.sd import StableDiffusion
from shardtrain.methods.registry import METHODS
from shardtrain.optim.registry import OPTIMIZERS
from shardtrain.plugin import Column, Full, Optimizer, PictureField, register, setting, settings_group
from tests.support.inprocess import config_and_method
from tests.support.models import write_data
from tests.support.runs import assert_identical, assert_same_training, column, refused, stored, stored_group, train

PACKAGE = Path(__file__).parents[1] / "shardtrain"
# The modules that are part of one built-in component, as a plug-in could bring its own.
OWN_MODULES = {
    "families.wan_vace": ("data.conditions",),
    "methods.lora": (
        "methods.starting_lora",
        "methods.lora_layers",
        "export.lora.adapters",
        "sharding.weights.new_adapters",
    ),
    "methods.ip_adapter": ("methods.ip_adapter_files",),
    "optim.adamw": ("optim.eight_bit",),
}


def add_components(rank):
    @settings_group("Dimming")
    @dataclass(frozen=True)
    class DimmingSettings:
        dimming: float = setting(0.0, "How much a bright reference picture holds the prediction down.")
        reference_column: str = setting("conditioning_image", "The column with the reference pictures.")

    @register
    class Dimmed(Full):
        name = "dimmed"
        settings_groups = (DimmingSettings,)

        @classmethod
        def data_fields(cls, fields, config, support):
            column = Column.of(config.of(DimmingSettings), "reference_column")
            return (
                *fields,
                PictureField(name="reference", label="reference picture", column=column, shares_crop=False),
            )

        def loss_terms(self, prediction, target, inputs):
            brightness = inputs.encodings["reference"]["raw"].mean(dim=(1, 2, 3))
            dimming = self.settings(DimmingSettings).dimming * brightness * prediction.square().mean(dim=(1, 2, 3))
            return {"brightness": brightness, "dimming": dimming}

    @register
    class Normalized(Optimizer):
        """SGD with momentum, on gradients that each have a norm of one."""

        name = "normalized"
        like_weights = ("momentum_buffer",)
        is_elementwise = False

        def build(self, groups, config):
            return torch.optim.SGD(groups, momentum=0.5)

        def update(self):
            gradients = [shard.grad for shard in self.inner.param_groups[0]["params"]]
            squared_norms = self.sum_over_shards(torch.stack([each.square().sum() for each in gradients]))
            for gradient, squared_norm in zip(gradients, squared_norms, strict=True):
                gradient /= squared_norm.sqrt() + 1e-3
            self.inner.step()


def test_a_new_method_and_optimizer_give_one_result_on_any_layout_and_resume(base, data, tmp_path):
    settings = {"pretrained_model_name_or_path": base("sd"), "train_data_dir": data, "checkpointing_steps": 1}
    settings |= {"method": "dimmed", "dimming": 0.5, "optimizer": "normalized", "adam_epsilon": None}
    three, one, again = (tmp_path / name for name in ("three", "one", "again"))
    train({**settings, "output_dir": three}, ranks=3, before=add_components)
    whole = {"sharding_strategy": "none", "shard_frozen": "off", "train_batch_size": 6}
    train({**settings, **whole, "output_dir": one}, ranks=1, before=add_components)
    assert column(three, "brightness") == pytest.approx(column(one, "brightness"))
    assert column(one, "brightness") == pytest.approx([0.5] * 3, abs=0.02)
    assert_same_training(
        *(stored_group(path) for path in (three / "checkpoint-3", one / "checkpoint-3", one / "checkpoint-1"))
    )
    train(
        {**settings, "output_dir": again, "resume_from_checkpoint": three / "checkpoint-1"},
        ranks=3,
        before=add_components,
    )
    assert_identical(stored(again / "checkpoint-3"), stored(three / "checkpoint-3"))
    elsewhere = {**settings, "output_dir": tmp_path / "no"}
    assert "--dimming is for --method dimmed" in refused({**elsewhere, "method": "full"}, before=add_components)
    assert "--adam_beta1 is for --optimizer adamw" in refused({**elsewhere, "adam_beta1": 0.5}, before=add_components)


def add_family_whose_text_encoder_reads_the_image(rank):
    @FAMILIES.register
    class Editing(StableDiffusion):
        name = "editing"
        related_pipelines = ("EditingPipeline",)

        def fields(self, config):
            return tuple(
                replace(f, encoder_also_reads=(IMAGE,)) if f.name == CAPTION else f for f in super().fields(config)
            )

        def encode_text(self, models, captions, device, pixels):
            left_edge = pixels[..., 0].mean(dim=(1, 2)).view(-1, 1, 1)
            return {"tokens": super().encode_text(models, captions, device)["tokens"] * 20 * (left_edge - 0.5)}


def test_a_stored_encoding_depends_on_all_that_its_encoder_reads(base, tmp_path):
    model, data = tmp_path / "model", write_data(tmp_path / "data")
    shutil.copytree(base("sd"), model)
    index, metadata = model / "model_index.json", data / "metadata.jsonl"
    index.write_text(index.read_text().replace("StableDiffusionPipeline", "EditingPipeline"))
    metadata.write_text(re.sub(r"picture \w", "alike", metadata.read_text()))
    settings = {"pretrained_model_name_or_path": model, "train_data_dir": data, "method": "full", "random_flip": True}
    for precompute in ("on", "off"):
        run = {"precompute": precompute, "precompute_dir": tmp_path / "store", "output_dir": tmp_path / precompute}
        train({**settings, **run}, ranks=1, before=add_family_whose_text_encoder_reads_the_image)
    assert column(tmp_path / "on", "loss") == pytest.approx(column(tmp_path / "off", "loss"), rel=1e-5)


def test_only_families_name_components_or_the_shape_of_latents():
    # The library and `gather` have no family to ask, and the demo builds a model of its own.
    allowed = ("families/", "demo/", "export/", "library/", "utils/model_location.py")
    names = re.compile(
        r"""["'](vae|unet|transformer|text_encoder(_\d)?|scheduler|block_out_channels|latent_channels)["']"""
    )
    sources = {path.relative_to(PACKAGE).as_posix(): path.read_text() for path in PACKAGE.rglob("*.py")}
    assert [name for name, text in sources.items() if names.search(text) and not name.startswith(allowed)] == []


def needed_by(module):
    """Return the values that a module imports from the package and uses outside annotations, with their modules."""
    nodes = list(ast.walk(tree := ast.parse(inspect.getsource(module))))
    for node in nodes:
        node.annotation = node.returns = None
    used = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
    assert not [a.name for node in nodes if isinstance(node, ast.Import) for a in node.names if "shardtrain" in a.name]
    return [
        (alias.name, getattr(import_module(node.module), alias.name), node.module)
        for node in nodes
        if isinstance(node, ast.ImportFrom) and node.module.startswith("shardtrain")
        for alias in node.names
        if (alias.asname or alias.name) in used
    ]


def test_built_in_components_need_only_public_names():
    """Besides those, each may have settings and helpers that no other uses, and extend another's classes."""
    modules = {inspect.getmodule(each) for registry in (FAMILIES, METHODS, ALGORITHMS, OPTIMIZERS) for each in registry}
    needs = {module: needed_by(module) for module in modules if module.__name__.startswith("shardtrain.")}
    users = [name for imports in needs.values() for name, _, _ in imports]
    private = set()
    for module, imports in needs.items():
        own = [f"shardtrain.{name}" for name in OWN_MODULES.get(module.__name__.removeprefix("shardtrain."), ())]
        classes = [
            each for each in vars(module).values() if inspect.isclass(each) and each.__module__ == module.__name__
        ]
        groups = [group for each in classes for group in getattr(each, "settings_groups", ())]
        bases = [base for each in classes for base in each.__bases__ if inspect.getmodule(base) in needs]
        for name, value, home in imports:
            is_public = name in plugin.__all__ and getattr(plugin, name) is value
            is_own = users.count(name) == 1 and (value in groups or home in own or f"{home}.{name}" in own)
            if not (is_public or is_own or value in bases):
                private.add(name)
    assert private == set()


def test_sana_runs_on_public_names_alone_annotations_included():
    source = (PACKAGE / "families/sana.py").read_text()
    exec(re.sub(r"from shardtrain[\w.]+ import", "from shardtrain.plugin import", source), namespace := {})
    assert namespace["Sana"].setting_names() == FAMILIES["sana"].setting_names()


def test_no_object_hands_its_config_on(job):
    _, method = config_and_method(job)
    assert not any(hasattr(holder, "config") for holder in (method, method.family, method.support))
