from contextlib import contextmanager

import diffusers
import pytest
import torch
from safetensors.torch import load_file

from shardtrain import ShardtrainError
from shardtrain.training.hooks import add_update_hook
from tests.support.inprocess import CPU, method_for, whole_models
from tests.support.pairs import WORD, pair_settings
from tests.support.runs import stored, train


def test_only_the_new_rows_train_and_have_optimizer_state(base, data, tmp_path):
    @contextmanager
    def compare_tables(state):
        yield
        table = state.models.loaded["text_encoder"].embeddings.token_embedding.base_layer.weight
        assert torch.equal(table.full_tensor(), original)
        assert not any(state.models.loaded[name].training for name in ("unet", "vae"))

    pipeline = diffusers.DiffusionPipeline.from_pretrained(base("sd"))
    original = pipeline.text_encoder.get_input_embeddings().weight.detach().clone()
    settings = {"num_vectors": 3, "adam_weight_decay": 0.5, "gradient_checkpointing": True, "output_dir": tmp_path}
    train(
        {**pair_settings("sd", "textual_inversion", base, data), **settings},
        before=lambda rank: add_update_hook(compare_tables),
    )

    assert sorted(tuple(tensor.shape) for tensor in stored(tmp_path / "checkpoint-3").values()) == [(), *[(3, 16)] * 3]
    learned = load_file(tmp_path / "learned_embeds.safetensors")[WORD]
    assert len(learned.unique(dim=0)) == 3
    pipeline.load_textual_inversion(str(tmp_path / "learned_embeds.safetensors"))
    assert torch.equal(pipeline.text_encoder.get_input_embeddings().weight, torch.cat([original, learned]))


def test_a_new_word_starts_as_its_initializer(base, data):
    method = method_for(pair_settings("sdxl", "textual_inversion", base, data))
    models, caption = whole_models(method), method.fields[-1].fixed[0]
    new, known = (
        method.family.encode_text(models, [text], CPU) for text in (caption, caption.replace(f"{WORD} {WORD}_1", "a a"))
    )
    assert WORD in caption
    assert torch.equal(new["tokens"], known["tokens"])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"initializer_token": "toy"}, "is 3 tokens"),
        ({"placeholder_token": "a"}, "already has"),
        ({"placeholder_token": "my toy"}, "one word"),
        ({"placeholder_token": None}, "needs --placeholder_token"),
        ({"num_vectors": 40}, "more than a caption has room for"),
    ],
)
def test_unusable_words_are_refused(base, data, settings, message):
    with pytest.raises(ShardtrainError, match=message):
        whole_models(method_for({**pair_settings("sd", "textual_inversion", base, data), **settings}))
