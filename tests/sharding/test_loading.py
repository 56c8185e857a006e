import json
import os
import shutil
import threading

import diffusers
import psutil
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import shardtrain
from shardtrain.sharding.shards import local_bytes
from shardtrain.sharding.weights import lazy as lazy_weights
from shardtrain.sharding.weights.blueprint import InitRecorder, pretrained_blueprint
from shardtrain.sharding.weights.lazy import file_weights
from shardtrain.sharding.weights.loading import materialize
from shardtrain.utils.model_location import ModelLocation
from tests.support import models
from tests.support.ranks import on_ranks
from tests.support.runs import assert_identical, stored_group, train

UNET = diffusers.UNet2DConditionModel


def test_every_kind_of_file_loads_as_from_pretrained_does(base, tmp_path):
    unet = UNET.from_pretrained(base("sd") / "unet")
    unet.save_pretrained(tmp_path / "indexed", max_shard_size="40KB")
    unet.save_pretrained(tmp_path / "bin", safe_serialization=False)
    unet.save_pretrained(tmp_path / "variant")
    models.unet().half().save_pretrained(tmp_path / "variant", variant="fp16", max_shard_size="40KB")
    shutil.copytree(tmp_path / "bin", tmp_path / "legacy")
    torch.save(unet.state_dict(), tmp_path / "legacy/diffusion_pytorch_model.bin", _use_new_zipfile_serialization=False)
    cases = [
        *((UNET, tmp_path / name, {}) for name in ("indexed", "bin", "legacy")),
        (UNET, tmp_path / "variant", {"variant": "fp16"}),
        (diffusers.SD3Transformer2DModel, base("sd3"), {"subfolder": "transformer", "dtype": torch.bfloat16}),
        (transformers.CLIPTextModel, base("sd"), {"subfolder": "text_encoder"}),
        (transformers.T5EncoderModel, base("flux"), {"subfolder": "text_encoder_2", "dtype": torch.float16}),
    ]

    def work():
        for model_class, path, options in cases:
            model = shardtrain.load_sharded(model_class, path, **options)
            stock = model_class.from_pretrained(path, **options)
            found = shardtrain.full_state_dict(model)
            assert_identical(found, stock.state_dict())
            assert {k: v.dtype for k, v in found.items()} == {k: v.dtype for k, v in stock.state_dict().items()}
            buffers = dict(model.named_buffers())
            assert all(torch.equal(buffers[name], buffer) for name, buffer in stock.named_buffers())

    on_ranks(3, work)


def test_published_key_spellings_load(base, tmp_path):
    """SD 1.5's own files name attention layers and CLIP's layers in older ways."""
    renames = {".to_q.": ".query.", ".to_k.": ".key.", ".to_v.": ".value.", ".to_out.0.": ".proj_attn."}
    for name, model_class in (("vae", diffusers.AutoencoderKL), ("text_encoder", transformers.CLIPTextModel)):
        folder = shutil.copytree(base("sd") / name, tmp_path / name)
        (path,) = folder.glob("*.safetensors")
        old = {}
        for key, tensor in load_file(path).items():
            for new, former in renames.items():
                key = key.replace(new, former)
            old[key if name == "vae" else f"text_model.{key.removeprefix('text_model.')}"] = tensor.clone()
        save_file(old, path)
        weights = pretrained_blueprint(model_class, ModelLocation(str(folder))).weights
        stock = model_class.from_pretrained(base("sd") / name)
        assert_identical({key: lazy.whole() for key, lazy in weights.items()}, stock.state_dict())


class Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_bad_weight_files_are_refused_by_name(base, tmp_path):
    folder = shutil.copytree(base("sd") / "unet", tmp_path / "unet")
    path, location = folder / "diffusion_pytorch_model.safetensors", ModelLocation(str(folder))
    weights = {key: tensor.clone() for key, tensor in load_file(path).items()}

    save_file({key: tensor for key, tensor in weights.items() if key != "conv_in.bias"}, path)
    with pytest.raises(shardtrain.ShardtrainError, match=r"conv_in\.bias is missing"):
        pretrained_blueprint(UNET, location)
    os.truncate(path, path.stat().st_size - 9)
    with pytest.raises(shardtrain.ShardtrainError, match=r"model\.safetensors: damaged"):
        pretrained_blueprint(UNET, location)
    path.unlink()
    with pytest.raises(shardtrain.ShardtrainError, match="no weights found"):
        pretrained_blueprint(UNET, location)
    torch.save({"conv_in.bias": Payload(tmp_path / "ran")}, path.with_suffix(".bin"))
    with pytest.raises(shardtrain.ShardtrainError, match="not safe to load"):
        pretrained_blueprint(UNET, location)
    assert not (tmp_path / "ran").exists()


def test_no_rank_ever_holds_a_private_copy_of_the_whole_model(tmp_path):
    unet = models.unet(block_out_channels=(256, 512))
    unet.save_pretrained(tmp_path)
    whole = sum(parameter.nbytes for parameter in unet.parameters())

    def work():
        def private():
            info = psutil.Process().memory_info()
            return info.rss - info.shared

        shardtrain.shard(models.unet())
        start, peak, done = private(), [0], threading.Event()

        def watch():
            while not done.wait(0.001):
                peak[0] = max(peak[0], private())

        threading.Thread(target=watch).start()
        model = shardtrain.load_sharded(UNET, tmp_path)
        done.set()
        return peak[0] - start, sum(map(local_bytes, model.parameters()))

    for peak, held in on_ranks(4, work):
        assert held == pytest.approx(whole / 4, rel=0.02)
        assert peak < 0.5 * whole


def test_recorded_initialisation_has_the_stock_distributions_and_zeros():
    def new(seed):
        with InitRecorder(seed).building() as recorder:
            model = diffusers.ControlNetModel.from_unet(unet, load_weights_from_unet=False)
        assert all(parameter.is_meta for parameter in model.parameters())
        return {name: lazy.whole() for name, lazy in recorder.weights(model, "controlnet").items()}

    unet = models.unet()
    stock, ours = diffusers.ControlNetModel.from_unet(unet, load_weights_from_unet=False).state_dict(), new(1)
    assert ours.keys() == stock.keys()
    for name, tensor in stock.items():
        if tensor.min() == tensor.max():
            assert torch.equal(ours[name], tensor), name
        elif tensor.numel() > 1000:
            assert ours[name].std().item() == pytest.approx(tensor.std().item(), rel=0.1), name
            assert ours[name].abs().max().item() == pytest.approx(tensor.abs().max().item(), rel=0.05), name
    assert_identical(new(1), ours)
    assert not torch.equal(new(2)["conv_in.weight"], ours["conv_in.weight"])
    twins = [ours[f"mid_block.resnets.{index}.conv1.weight"] for index in (0, 1)]
    assert not torch.equal(*twins)


@pytest.mark.full
def test_a_controlnet_made_from_the_unet_starts_alike_on_one_and_three_ranks(job, base, tmp_path):
    # The first update of a warm-up has a learning rate of zero, so the checkpoint holds the initial weights.
    still = {"controlnet_model_name_or_path": None, "lr_scheduler": "constant_with_warmup", "max_train_steps": 1}
    for ranks in (1, 3):
        train({**job, **still, "output_dir": tmp_path / str(ranks)}, ranks)
    one, three = (stored_group(tmp_path / f"{ranks}/checkpoint-1") for ranks in (1, 3))
    assert_identical(one, three)
    unet = UNET.from_pretrained(base("sd") / "unet")
    stock = diffusers.ControlNetModel.from_unet(unet, conditioning_embedding_out_channels=(16, 32)).state_dict()
    for name, tensor in stock.items():
        is_drawn = name.startswith("controlnet_cond_embedding") and "conv_out" not in name
        assert torch.equal(one[f"controlnet.{name}"], tensor) != is_drawn, name


def test_rows_are_read_from_the_file_and_not_faulted_in(tmp_path):
    tensors = {"matrix": torch.randn(4096, 256).bfloat16(), "scalar": torch.tensor(3)}
    save_file(tensors, tmp_path / "weights.safetensors")
    weights, process = file_weights(tmp_path / "weights.safetensors"), psutil.Process()
    before = process.io_counters().read_chars
    rows = weights["matrix"].read(slice(1024, 2048))
    assert process.io_counters().read_chars - before == pytest.approx(rows.nbytes, rel=0.05)
    assert torch.equal(rows, tensors["matrix"][1024:2048])
    assert weights["scalar"].whole() == 3
    assert weights["matrix"].read(slice(4096, 4096)).shape == (0, 256)


@pytest.mark.parametrize("head", ["absent", "equal", "different", "different in its last row"])
@pytest.mark.parametrize("says", [True, None], ids=["tied", "no key"])
def test_a_head_is_tied_or_not_as_from_pretrained_has_it(base, tmp_path, monkeypatch, says, head):
    monkeypatch.setattr(lazy_weights, "_ROWS_AT_ONCE", 100)
    folder = shutil.copytree(base("flux2") / "text_encoder", tmp_path / "encoder")
    config, tensors = json.loads((folder / "config.json").read_text()), load_file(folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config | ({"tie_word_embeddings": says} if says else {})))
    table, key = (next(key for key in tensors if part in key) for part in ("embed_tokens", "lm_head"))
    if head == "absent":
        del tensors[key]
    elif head != "different":
        tensors[key] = tensors[table].clone()
        tensors[key][-1] += head != "equal"
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})

    model_class = transformers.Mistral3ForConditionalGeneration
    blueprint, stock = (
        pretrained_blueprint(model_class, ModelLocation(str(folder))),
        model_class.from_pretrained(folder),
    )
    materialize(blueprint, torch.device("cpu"))
    assert_identical(blueprint.model.state_dict(), stock.state_dict())
    assert torch.equal(blueprint.model.get_input_embeddings().weight, tensors[table])
    assert len(list(blueprint.model.parameters())) == len(list(stock.parameters()))
    assert lazy_weights.was_untied(blueprint.model) == head.startswith("different")
