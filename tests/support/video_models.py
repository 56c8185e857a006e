"""Random-weight pipelines of each kind of Wan."""

import string

import diffusers
import transformers

WIDTH = 16
LATENTS = 4
BOUNDARY = 0.875


def wan(*, from_image=False, experts=False, timed_tokens=False):
    """As published, only 2.1's model for a first frame has CLIP, and only TI2V has a timestep for each token."""
    pieces = ["<pad>", "</s>", "<unk>", "\u2581", *string.ascii_lowercase, "&"]
    text = transformers.UMT5Config(vocab_size=len(pieces), d_model=WIDTH, d_kv=8, d_ff=32, num_layers=2, num_heads=2)
    parts = {
        "tokenizer": transformers.T5Tokenizer([(piece, -1.0) for piece in pieces], extra_ids=0),
        "text_encoder": transformers.UMT5EncoderModel(text),
        "scheduler": diffusers.UniPCMultistepScheduler(
            prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3.0
        ),
        "vae": diffusers.AutoencoderKLWan(
            base_dim=4,
            z_dim=LATENTS,
            dim_mult=[1, 1, 2],
            num_res_blocks=1,
            temperal_downsample=[True, True],
            scale_factor_spatial=4,
            latents_mean=[0.1, -0.2, 0.3, 0.0],
            latents_std=[1.5, 0.5, 2.0, 1.0],
        ),
    }
    sizes = {"num_attention_heads": 2, "attention_head_dim": 12, "ffn_dim": 32, "num_layers": 2, "freq_dim": 16}
    sizes |= {"in_channels": 2 * LATENTS + 4 if from_image else LATENTS, "out_channels": LATENTS, "text_dim": WIDTH}
    if from_image and not experts:
        sizes |= {"image_dim": 8, "added_kv_proj_dim": 24}
        clip = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
        config = transformers.CLIPVisionConfig(**clip, image_size=8, patch_size=4, projection_dim=8)
        parts["image_encoder"] = transformers.CLIPVisionModelWithProjection(config)
        parts["image_processor"] = transformers.CLIPImageProcessor(size={"height": 8, "width": 8}, do_center_crop=False)
    for name in ("transformer", "transformer_2")[: 1 + experts]:
        parts[name] = diffusers.WanTransformer3DModel(**sizes, rope_max_seq_len=64)
    pipeline = diffusers.WanImageToVideoPipeline if from_image else diffusers.WanPipeline
    return pipeline(**parts, boundary_ratio=BOUNDARY if experts else None, expand_timesteps=timed_tokens)
