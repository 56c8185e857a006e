import json
import os
import pickle
import shutil
import subprocess
import sys

import diffusers
import pytest
import torch
import torch.distributed.checkpoint as dcp
from diffusers.training_utils import EMAModel
from torch.distributed.fsdp import FullyShardedDataParallel, StateDictType

import shardtrain
from shardtrain.cli import main
from tests.support.damage import DAMAGE
from tests.support.ranks import on_ranks
from tests.support.runs import assert_identical, stored_group

CONTROLNET = diffusers.ControlNetModel


def gather(*arguments):
    main(["gather", *map(str, arguments)])


def failure(capsys, *arguments, command="gather"):
    with pytest.raises(SystemExit) as exit:
        main([command, *map(str, arguments)])
    assert exit.value.code == 1
    message = capsys.readouterr().err
    assert "Traceback" not in message
    return message


def loaded(folder, **options):
    return {f"controlnet.{k}": v for k, v in CONTROLNET.from_pretrained(folder, **options).state_dict().items()}


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_gather_writes_into_the_checkpoint_without_torch_and_changes_nothing_else(run):
    checkpoint = run / "checkpoint-2"
    before = contents(checkpoint)
    program = (
        f"import sys, shardtrain.cli as c; c.main(['gather', {str(checkpoint)!r}]); assert 'torch' not in sys.modules"
    )
    for _ in range(2):
        subprocess.run([sys.executable, "-c", program], check=True, timeout=60)
    assert before.items() <= contents(checkpoint).items()
    assert_identical(loaded(checkpoint, subfolder="controlnet"), stored_group(checkpoint))
    assert_identical(loaded(checkpoint, subfolder="controlnet_ema"), stored_group(checkpoint, "ema"))
    assert json.loads((checkpoint / "controlnet/config.json").read_text())["_class_name"] == "ControlNetModel"
    ema = EMAModel.from_pretrained(checkpoint / "controlnet_ema", CONTROLNET)
    assert (ema.decay, ema.optimization_step) == (0.99, 2)


def test_a_runs_folder_a_missing_parent_a_dtype_and_a_shard_size(run, tmp_path, capsys):
    target = tmp_path / "not/yet/there"
    gather(run, "--output_dir", target, "--dtype", "bf16", "--max_shard_size", "20KB", "--weights", "live")
    assert [path.name for path in target.iterdir()] == ["controlnet"]
    index = json.loads((target / "controlnet/diffusion_pytorch_model.safetensors.index.json").read_text())
    assert len(set(index["weight_map"].values())) > 2
    expected = {name: tensor.bfloat16() for name, tensor in stored_group(run / "checkpoint-4").items()}
    assert_identical(loaded(target / "controlnet", dtype=torch.bfloat16), expected)
    assert index["metadata"]["total_size"] == sum(tensor.nbytes for tensor in expected.values())

    assert "--overwrite" in failure(capsys, run, "--output_dir", target)
    gather(run, "--output_dir", target, "--overwrite")
    assert len(list((target / "controlnet").iterdir())) == 2


def test_wrong_arguments_are_explained_before_any_work(run, tmp_path, capsys):
    (tmp_path / "file").touch()
    assert "no such folder" in failure(capsys, tmp_path / "absent")
    assert "is not a checkpoint" in failure(capsys, tmp_path)
    assert "could not write" in failure(capsys, run, "--output_dir", tmp_path / "file/out")
    assert "own shards" in failure(capsys, run, "--output_dir", run / "checkpoint-4/shards")
    assert "is not a size" in failure(capsys, run, "--max_shard_size", "big")
    assert 'did you mean "--dtype"' in failure(capsys, run, "--dtyp", "bf16")


@pytest.mark.parametrize(("damage", "file"), DAMAGE.values(), ids=DAMAGE)
def test_damage_is_named_and_nothing_is_written(run, tmp_path, capsys, damage, file):
    damage(run / "checkpoint-4")
    assert f"checkpoint-4/{file}" in failure(capsys, run / "checkpoint-4", "--output_dir", tmp_path / "out")
    assert not list((tmp_path / "out").rglob("*"))
    assert f"checkpoint-4/{file}" in failure(capsys, run / "checkpoint-4", command="inspect")


def test_weights_gather_without_the_optimizers_files(run):
    for path in (run / "checkpoint-4/shards").glob("optimizer-*"):
        path.unlink()
    gather(run)
    assert_identical(loaded(run / "checkpoint-4/controlnet"), stored_group(run / "checkpoint-4"))


def test_a_pipeline_can_be_assembled_from_a_base_model_that_has_moved(run, base, tmp_path, capsys):
    moved = shutil.copytree(base("sd"), tmp_path / "moved")
    (moved / "vae/note.txt").write_text("moved")
    gather(run, "--pipeline", "--base_model", moved)
    pipeline = diffusers.DiffusionPipeline.from_pretrained(run / "checkpoint-4/pipeline")
    assert_identical(
        {f"controlnet.{k}": v for k, v in pipeline.controlnet.state_dict().items()},
        stored_group(run / "checkpoint-4", "ema"),
    )
    assert (run / "checkpoint-4/pipeline/vae/note.txt").exists()
    assert "is the base model" in failure(
        capsys, run, "--pipeline", "--base_model", moved, "--output_dir", moved, "--overwrite"
    )


def test_inspect_prints_step_layout_and_sizes(run, capsys):
    main(["inspect", str(run)])
    report = capsys.readouterr().out
    count = sum(tensor.numel() for tensor in stored_group(run / "checkpoint-4").values())
    for expected in (
        "step        4",
        "ranks 2",
        "strategy full",
        f"ema         controlnet: {count:,} values",
        "checksums match",
    ):
        assert expected in report


@pytest.fixture(scope="module")
def distcp(start_controlnet, tmp_path_factory):
    folder = tmp_path_factory.mktemp("distcp")

    def work():
        state = shardtrain.load_sharded(CONTROLNET, start_controlnet).state_dict()
        dcp.save({"model": state, "ema": state, "step": 3}, checkpoint_id=folder / "plain")
        # As accelerate's FSDP plugin saves.
        old = FullyShardedDataParallel(CONTROLNET.from_pretrained(start_controlnet), device_id=torch.device("cpu"))
        with FullyShardedDataParallel.state_dict_type(old, StateDictType.SHARDED_STATE_DICT):
            writer = dcp.FileSystemWriter(folder / "accelerate/pytorch_model_fsdp_0")
            dcp.save({"model": old.state_dict()}, storage_writer=writer)

    on_ranks(3, work)
    return folder


def test_distcp_checkpoints_are_converted(distcp, start_controlnet, base, tmp_path, capsys):
    config = ("--model_config", start_controlnet / "config.json")
    gather(distcp / "accelerate", *config, "--output_dir", tmp_path / "a")
    assert "--key_prefix" in failure(capsys, distcp / "plain", *config, "--output_dir", tmp_path / "b")
    gather(distcp / "plain", *config, "--output_dir", tmp_path / "b", "--key_prefix", "ema")
    for name in "ab":
        assert_identical(loaded(tmp_path / name), loaded(start_controlnet))
    (tmp_path / "config.json").write_text("mine")
    assert "config.json exists" in failure(capsys, distcp / "accelerate", *config, "--output_dir", tmp_path)
    assert "--model_config" in failure(capsys, distcp / "plain")
    wrong = failure(
        capsys, distcp / "accelerate", "--model_config", base("sd") / "unet", "--output_dir", tmp_path / "c"
    )
    assert "does not hold the UNet2DConditionModel" in wrong


def test_distcp_metadata_cannot_run_code(distcp, start_controlnet, tmp_path, capsys):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    folder = shutil.copytree(distcp / "plain", tmp_path / "hostile")
    (folder / ".metadata").write_bytes(pickle.dumps(Payload()))
    assert "allow-list" in failure(capsys, folder, "--model_config", start_controlnet, "--output_dir", tmp_path / "out")
    assert not (tmp_path / "ran").exists()
