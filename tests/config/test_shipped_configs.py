from pathlib import Path

import pytest
import yaml

from tests.support.pairs import EDITING, PAIRS, VIDEO, WITH_LANGUAGE_MODELS, WORD, data_settings, text_settings
from tests.support.runs import COMMON, column, train

CONFIGS = Path(__file__).parents[2] / "configs"


def test_there_is_one_for_every_pair():
    assert sorted(path.stem for path in CONFIGS.iterdir()) == sorted(map("_".join, PAIRS))


@pytest.mark.parametrize(("family", "method"), PAIRS)
def test_it_trains_a_tiny_model_of_its_family(family, method, base, data, tmp_path):
    path = CONFIGS / f"{family}_{method}.yaml"
    own = yaml.safe_load(path.read_text())
    tiny = {
        "pretrained_model_name_or_path": base(family),
        "resolution": 16,
        "train_batch_size": 1,
        "max_train_steps": 1,
        "lr_warmup_steps": 0,
        "dataloader_num_workers": 0,
        "num_validation_images": 0,
        "bucket_step": 8 if own.get("aspect_ratio_buckets") else None,
        "max_sequence_length": 16 if "max_sequence_length" in own else None,
    }
    if family.startswith(WITH_LANGUAGE_MODELS):
        tiny |= text_settings(family) | {"max_sequence_length": 40}
    if family in (*EDITING, *VIDEO):
        tiny |= {"bucket_step": None, "bucket_list": "16,16"} | (
            {"max_sequence_length": 512} if family in VIDEO else {}
        )
    tiny |= data_settings(family, data)
    words = {"placeholder_token": WORD, "initializer_token": "a"} if method == "textual_inversion" else {}
    unset = dict.fromkeys(COMMON)
    output = train({**unset, "config": path, **tiny, **words, "output_dir": tmp_path}, ranks=1)
    assert f"Training {family} {method}" in output
    # Qwen-Image's published config has this key, of which diffusers warns.
    assert [line for line in output.splitlines() if "warning" in line and "pooled_projection_dim" not in line] == []
    assert column(tmp_path, "loss")[0] > 0
