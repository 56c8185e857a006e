"""Settings and data for DMD2, DPO and NFT on tiny models."""

import json
from functools import cache
from pathlib import Path

from tests.support.pairs import pair_settings

WHOLE = {"sharding_strategy": "none", "shard_frozen": "off"}
OWN = {
    "dmd2": {"student_steps": 2, "critic_updates": 2},
    "dpo": {"beta_dpo": 20, "supervised_weight": 0.1, "random_flip": False},
    "nft": {
        "plugin": Path(__file__).with_name("rewards.py"),
        **{"reward": "brightness", "samples_per_prompt": 2, "sampling_steps": 2, "nft_beta": 0.5},
    },
}


@cache
def paired(folder):
    """A metadata file in which each sample's rejected picture is a copy of another's of the same kind."""
    rows = [json.loads(line) for line in (folder / "metadata.jsonl").read_text().splitlines()]
    column = next(name for name in ("file_name", "image", "video") if name in rows[0])

    def kind(row):
        return Path(row[column]).suffix

    for number, row in enumerate(rows):
        row["rejected_image"] = next(each for each in rows[number + 1 :] + rows if kind(each) == kind(row))[column]
    path = folder.with_name(f"{folder.name}-pairs.jsonl")
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def settings_for(algorithm, family, method, base, data):
    settings = pair_settings(family, method, base, data) | {"algorithm": algorithm, **OWN[algorithm]}
    settings |= {"train_text_encoder": None, "text_encoder_lr": None, "lr_warmup_steps": 0, "max_grad_norm": 1.0}
    return settings | ({"jsonl_for_train": paired(settings["train_data_dir"])} if algorithm == "dpo" else {})
