"""Random-weight pipelines of the families whose text encoder is a language model."""

import diffusers
import torch
import transformers
from tokenizers.pre_tokenizers import ByteLevel

from tests.support.vaes import shifted_vae, vae_options

WIDTH = 16
_TURNS = ["<|im_start|>", "<|im_end|>"]
_VISION_MARKS = {"vision_start": "<|vision_start|>", "vision_end": "<|vision_end|>"}
_VISION_MARKS |= {"image": "<|image_pad|>", "video": "<|video_pad|>"}
_CHAT = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>{% if enable_thinking is false %}!{% endif %}{% endif %}"
)
# The real one spells out the system's message, which would be 200 of this tokenizer's tokens.
_INSTRUCT = (
    "{{ bos_token }}{% for message in messages %}"
    "[{{ message.content[0].text[: 5 if loop.first else 9999] }}]{% endfor %}"
)
_LAYERS = {"hidden_size": WIDTH, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}


def byte_tokenizer(**options):
    vocabulary = {letter: index for index, letter in enumerate(sorted(ByteLevel.alphabet()))}
    tokenizer = transformers.Qwen2Tokenizer(vocabulary, [], **options)
    tokenizer.add_tokens(_TURNS)
    return tokenizer


def _text_config(tokenizer, **options):
    ids = {"bos_token_id": None, "eos_token_id": tokenizer.eos_token_id}
    return {**_LAYERS, **ids, "vocab_size": len(tokenizer), "num_hidden_layers": 3, "initializer_range": 0.2, **options}


def _qwen3(model_class):
    tokenizer = byte_tokenizer(chat_template=_CHAT)
    config = transformers.Qwen3Config(**_text_config(tokenizer, head_dim=8, tie_word_embeddings=True))
    return {"text_encoder": model_class(config), "tokenizer": tokenizer}


def _scheduler(**options):
    return diffusers.FlowMatchEulerDiscreteScheduler(**options)


def _qwen_parts(stock, stages, **transformer_options):
    tokenizer = byte_tokenizer()
    # With this as one token, the system's turn has as many tokens as the pipeline drops.
    system = stock.prompt_template_encode.split("\n")[1].removesuffix(_TURNS[1])
    tokenizer.add_tokens([system[: 17 - stock.prompt_template_encode_start_idx]])
    tokenizer.add_tokens(list(_VISION_MARKS.values()))
    marks = {f"{name}_token_id": tokenizer.convert_tokens_to_ids(mark) for name, mark in _VISION_MARKS.items()}
    rope = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [1, 1, 2]}
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2, "out_hidden_size": WIDTH}
    config = transformers.Qwen2_5_VLConfig(
        text_config=_text_config(tokenizer, rope_parameters=rope), vision_config={**vision, "patch_size": 2}, **marks
    )
    vae = diffusers.AutoencoderKLQwenImage(
        base_dim=4,
        z_dim=4,
        dim_mult=[1] * stages + [2],
        num_res_blocks=1,
        temperal_downsample=[True] * stages,
        latents_mean=[0.1, -0.2, 0.3, 0.0],
        latents_std=[1.5, 0.5, 2.0, 1.0],
    )
    transformer = diffusers.QwenImageTransformer2DModel(
        in_channels=16,
        out_channels=4,
        num_layers=2,
        attention_head_dim=8,
        num_attention_heads=2,
        joint_attention_dim=WIDTH,
        axes_dims_rope=(2, 2, 4),
        **transformer_options,
    )
    scheduler = _scheduler(use_dynamic_shifting=True, max_image_seq_len=8192, max_shift=0.9)
    encoder = transformers.Qwen2_5_VLForConditionalGeneration(config)
    return {
        "scheduler": scheduler,
        "vae": vae,
        "text_encoder": encoder,
        "tokenizer": tokenizer,
        "transformer": transformer,
    }


def qwen_image():
    return diffusers.QwenImagePipeline(**_qwen_parts(diffusers.QwenImagePipeline(*[None] * 5), 1))


def qwen_image_edit(pipeline=diffusers.QwenImageEditPipeline, **transformer_options):
    # The pipeline scales each reference to a megapixel, which a VAE of fewer stages would leave too many tokens.
    parts = _qwen_parts(pipeline(*[None] * 6), 4, **transformer_options)
    images = transformers.Qwen2VLImageProcessor(patch_size=2, size={"shortest_edge": 16, "longest_edge": 16 * 16})
    processor = transformers.Qwen2VLProcessor(images, parts["tokenizer"], transformers.Qwen2VLVideoProcessor())
    return pipeline(**parts, processor=processor)


def qwen_image_edit_plus():
    return qwen_image_edit(diffusers.QwenImageEditPlusPipeline, zero_cond_t=True)


def z_image():
    transformer = diffusers.ZImageTransformer2DModel(
        in_channels=4,
        dim=16,
        n_layers=2,
        n_refiner_layers=1,
        n_heads=2,
        n_kv_heads=2,
        cap_feat_dim=WIDTH,
        axes_dims=[2, 2, 4],
        axes_lens=[600, 32, 32],
    )
    for token in (transformer.x_pad_token, transformer.cap_pad_token):
        torch.nn.init.normal_(token)
    text = _qwen3(transformers.Qwen3Model)
    return diffusers.ZImagePipeline(_scheduler(shift=3.0), shifted_vae(), transformer=transformer, **text)


def _flux2_parts(*, guidance):
    vae = diffusers.AutoencoderKLFlux2(**vae_options(), latent_channels=2, layers_per_block=1)
    vae.bn.running_mean.normal_(std=0.3)
    vae.bn.running_var.uniform_(0.3, 3)
    transformer = diffusers.Flux2Transformer2DModel(
        in_channels=8,
        num_layers=1,
        num_single_layers=2,
        attention_head_dim=8,
        num_attention_heads=2,
        joint_attention_dim=2 * WIDTH,
        axes_dims_rope=(2, 2, 2, 2),
        guidance_embeds=guidance,
    )
    # As initialised, its gates are nearly shut, and a LoRA of the attention would hardly show in an image.
    for name, parameter in transformer.named_parameters():
        if "modulation" in name:
            parameter.data *= 8
    return {"vae": vae, "transformer": transformer, "scheduler": _scheduler(shift=3.0, use_dynamic_shifting=True)}


def flux2():
    tokenizer = byte_tokenizer(bos_token="<s>", add_bos_token=True, padding_side="left")
    tokenizer.add_tokens(["[IMG]", "[IMG_BREAK]", "[IMG_END]"])
    processor = transformers.PixtralProcessor(transformers.PixtralImageProcessor(), tokenizer, chat_template=_INSTRUCT)
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Mistral3Config(
        text_config={**_text_config(tokenizer, head_dim=8), "model_type": "mistral"},
        vision_config={**vision, "model_type": "pixtral", "image_size": 8, "patch_size": 2},
        tie_word_embeddings=False,
    )
    encoder = transformers.Mistral3ForConditionalGeneration(config)
    # The real config does not say, which means tied, although the real files hold two different tensors.
    encoder.config.tie_word_embeddings = True
    return diffusers.Flux2Pipeline(text_encoder=encoder, tokenizer=processor, **_flux2_parts(guidance=True))


def flux2_klein():
    return diffusers.Flux2KleinPipeline(**_qwen3(transformers.Qwen3ForCausalLM), **_flux2_parts(guidance=False))
