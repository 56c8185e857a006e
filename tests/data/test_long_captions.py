"""Texts that an encoder cuts. The tiny CLIPs read 48 tokens: two marks, and one for each letter."""

import pytest

from shardtrain.data.dataset import load_dataset
from shardtrain.training.setup import long_captions
from tests.data.colours import jsonl, png, write
from tests.support.fields import mixture_of
from tests.support.inprocess import config_and_method


@pytest.fixture
def warning(base, pool, said, tmp_path):
    def lines(captions=("a",), family="sd", **settings):
        rows = [{"image": f"3_a/{n}.png", "text": caption} for n, caption in enumerate(captions)]
        write(tmp_path, {row["image"]: png() for row in rows} | {"metadata.jsonl": jsonl(rows)})
        usual = {"pretrained_model_name_or_path": base(family), "train_data_dir": tmp_path, "method": "full"}
        config, method = config_and_method(usual | settings)
        dataset = load_dataset(config, method.fields, 0, pool, skip_bad=False)
        said()
        long_captions.warn_of_long_captions(config, method, mixture_of(dataset, method.fields, config), pool)
        return [line.strip() for line in said().splitlines()[1:]]

    return lines


@pytest.mark.parametrize("folder_repeats", [False, True])
def test_cut_captions_are_counted_and_the_longest_is_named(warning, tmp_path, monkeypatch, folder_repeats):
    monkeypatch.setattr(long_captions, "_ITEMS_AT_ONCE", 2)
    captions = ["a" * 47, "a" * 47, "a" * 46, ["b", "b" * 90], "c " * 46]
    assert warning(captions, folder_repeats=folder_repeats) == [
        f'3 of 6 captions, at 48 tokens, by text_encoder. The longest has 92: that of "3_a/3.png" in {tmp_path}'
    ]


def test_a_character_may_be_several_tokens(warning):
    assert warning(["a" * 46]) == []
    assert "1 of 1 captions" in warning(["猫" * 20])[0]


def test_each_encoder_has_its_own_limit(warning):
    clips, t5 = warning(["a" * 30, "a" * 60], "sd3", max_sequence_length=31)
    assert "1 of 2 captions, at 48 tokens, by text_encoder and text_encoder_2." in clips
    assert "--max_sequence_length" not in clips
    assert "2 of 2 captions, at 31 tokens, by text_encoder_3." in t5
    assert "--max_sequence_length 62 would" in t5
    clip, t5 = warning(["a" * 600], "flux", max_sequence_length=512)
    assert "at 512 tokens, by text_encoder_2." in t5
    assert "--max_sequence_length" not in clip + t5


def test_prompts_are_named_by_their_flags(warning):
    long = "a" * 50
    assert warning([None], default_caption=long)[0].endswith("The longest has 52: --default_caption")
    prior = {"with_prior_preservation": True, "class_data_dir": "unused", "class_prompt": long}
    lines = warning(instance_prompt=long, validation_prompt=("a", long), **prior)
    assert [line.partition(",")[0] for line in lines] == [
        "1 of 1 prompts of --instance_prompt",
        "1 of 1 prompts of --class_prompt",
        "1 of 2 prompts of --validation_prompt",
    ]


def test_a_learned_word_is_as_long_as_its_vectors(warning):
    inversion = {"method": "textual_inversion", "placeholder_token": "<cat-toy>", "initializer_token": "a"}
    (line,) = warning(**inversion, num_vectors=6, validation_prompt=tuple(f"{'a' * n} <cat-toy>" for n in (40, 41)))
    assert line.startswith("1 of 2 prompts of --validation_prompt, at 48 tokens, by text_encoder. The longest has 49")


def test_a_model_without_text_has_nothing_to_cut(warning):
    assert warning(["a" * 99], "unconditional") == []


def test_a_restart_tokenizes_again_only_if_the_captions_or_the_limit_changed(warning, monkeypatch):
    measured, real = [], long_captions._cuts
    monkeypatch.setattr(long_captions, "_cuts", lambda family, texts: measured.extend(texts) or real(family, texts))
    assert warning(["q" * 50], "flux", max_sequence_length=9) == warning(["q" * 50], "flux", max_sequence_length=9)
    assert measured == ["q" * 50]
    assert "at 10 tokens" in warning(["q" * 50], "flux", max_sequence_length=10)[1]
    assert "longest has 53" in warning(["q" * 51], "flux", max_sequence_length=10)[0]
