from pathlib import Path

import pytest
import yaml

from tests.support.controls import CONTROLS, control_data
from tests.support.pairs import text_settings
from tests.support.runs import COMMON, metrics, train
from tests.support.tiers import tiered

CONFIGS = {path.stem: path for path in sorted((Path(__file__).parents[2] / "configs/control").glob("*.yaml"))}


@pytest.mark.parametrize("name", tiered(CONFIGS, quick=["wan_vace_lora"]))
def test_it_trains_a_tiny_model_of_its_kind(name, base, data, tmp_path):
    kind, own = name.rpartition("_")[0], yaml.safe_load(CONFIGS[name].read_text())
    tiny = {"pretrained_model_name_or_path": base(CONTROLS[kind].model), "resolution": 16, "train_batch_size": 1}
    tiny |= {"max_train_steps": 1, "lr_warmup_steps": 0, "dataloader_num_workers": 0, "gradient_accumulation_steps": 1}
    tiny |= text_settings(kind) | control_data(kind, data)
    tiny |= {"bucket_list": "16,16", "conditioning_image_column": "control"} if kind == "wan_vace" else {}
    tiny |= {"max_sequence_length": 40} if kind.startswith(("qwen", "z_", "flux", "sd3")) else {}
    output = train({**dict.fromkeys(COMMON), "config": CONFIGS[name], **tiny, "output_dir": tmp_path}, ranks=1)
    assert [line for line in output.splitlines() if "warning" in line and "pooled_projection_dim" not in line] == []
    (row,) = metrics(tmp_path)
    assert row["lr"] == pytest.approx(float(own["learning_rate"]))
    assert 0.01 < row["loss"] < 100
    assert row["grad_norm"] > 0
