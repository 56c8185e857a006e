"""The flags of diffusers' example scripts that are no settings here. None is passed over in silence."""

from typing import NamedTuple

from shardtrain.utils.errors import ShardtrainError


class StockFlag(NamedTuple):
    reason: str
    # The values that ask for nothing that is missing here. None means any.
    harmless: tuple[str, ...] | None = None


_OFF = ("false",)
_FOURTH_ENCODER = StockFlag("no family has a fourth text encoder")
_CROP = StockFlag("SDXL is told each image's true crop", ("0",))

STOCK_FLAGS = {
    "enable_xformers_memory_efficient_attention": StockFlag("torch's own attention is as economical"),
    "set_grads_to_none": StockFlag("gradients are always freed"),
    "local_rank": StockFlag("the launcher's environment says it"),
    "foreach_ema": StockFlag("the EMA is always updated that way"),
    "dataset_preprocess_batch_size": StockFlag("encodings are written to disk as they are made"),
    "sample_batch_size": StockFlag("class images are made one at a time on each rank"),
    "prior_generation_precision": StockFlag("class images are made in --mixed_precision"),
    "preserve_input_precision": StockFlag("16-bit grey images always keep their precision"),
    "save_model_epochs": StockFlag("`shardtrain gather` makes a model of any checkpoint; see --checkpointing_steps"),
    "save_steps": StockFlag("`shardtrain gather` takes the embeddings from any checkpoint; see --checkpointing_steps"),
    "dream_detail_preservation": StockFlag("only --dream_training uses it"),
    "debug_loss": StockFlag("metrics.jsonl has the loss of every update"),
    "pre_compute_text_embeddings": StockFlag("--precompute does so whenever it pays"),
    "skip_save_text_encoder": StockFlag("the result is always a whole pipeline"),
    "upcast_before_saving": StockFlag("the result is in fp32, unless --save_weight_dtype says otherwise"),
    "offload": StockFlag("--precompute takes the encoders off the device"),
    "fsdp_text_encoder": StockFlag("--shard_frozen shards the text encoder when it has to"),
    "remote_text_encoder": StockFlag("the text encoder is sharded and precomputed here instead"),
    "validation_scheduler": StockFlag("validation uses the base model's scheduler"),
    "skip_final_inference": StockFlag("there is none without --validation_prompt"),
    "complex_human_instruction": StockFlag("captions follow the stock pipeline's own instruction, as prompts do", ()),
    "enable_vae_tiling": StockFlag("samples are decoded in tiles when memory is short"),
    "vae_encode_batch_size": StockFlag("--precompute encodes in batches that fit"),
    "run_validation": StockFlag("validation runs if there is a --validation_prompt"),
    "log_dataset_samples": StockFlag("`shardtrain check-data` draws a sheet of samples"),
    "gaussian_init_lora": StockFlag("new adapters always start that way"),
    "vae_precision": StockFlag("the VAE runs in --mixed_precision, or in fp32 with --upcast_vae or if fp16 overflows"),
    "use_lora_bias": StockFlag("new adapters have no bias", _OFF),
    "train_norm_layers": StockFlag("a LoRA's norms stay frozen; --method full trains them", _OFF),
    "only_target_transformer_blocks": StockFlag("--method full trains every layer; see --lora_layers", _OFF),
    "loss_type": StockFlag("DPO has its sigmoid loss only", ("sigmoid",)),
    "vae_encode_mode": StockFlag("latents are sampled, except where the stock pipeline takes their mode"),
    "final_validation_prompt": StockFlag("give --validation_prompt, and a large --validation_steps", ()),
    "tokenizer_max_length": StockFlag(
        "captions are padded as the stock pipeline pads them; see --max_sequence_length", ()
    ),
    "text_encoder_use_attention_mask": StockFlag("text is encoded as the stock pipeline encodes it", _OFF),
    "validation_images": StockFlag(
        "it is of diffusers' scripts for VQGANs and for DeepFloyd IF's upscalers, which shardtrain does not replace", ()
    ),
    "class_labels_conditioning": StockFlag("it is for DeepFloyd IF's upscalers, which are not among the families", ()),
    "pretrained_tokenizer_4_name_or_path": _FOURTH_ENCODER,
    "pretrained_text_encoder_4_name_or_path": _FOURTH_ENCODER,
    "bnb_quantization_config_path": StockFlag("bitsandbytes' weights cannot be sharded; see --quantize_frozen", ()),
    "crops_coords_top_left_h": _CROP,
    "crops_coords_top_left_w": _CROP,
    "num_extra_conditioning_channels": StockFlag("the data has no extra channels to give the ControlNet", ("0",)),
    "enable_npu_flash_attention": StockFlag("shardtrain runs on CUDA and on the CPU", _OFF),
    "enable_model_cpu_offload": StockFlag(
        "--precompute takes the encoders off the device, --cpu_offload the rest", _OFF
    ),
    "dream_training": StockFlag("DREAM is not among the objectives", _OFF),
    "do_edm_style_training": StockFlag("EDM is not among the objectives", _OFF),
    "non_ema_revision": StockFlag("choose the weights to start from with --revision or --variant", ()),
    "save_as_full_pipeline": StockFlag("only the embeddings are saved, for `load_textual_inversion`", _OFF),
    "no_safe_serialization": StockFlag("nothing is written as a pickle", _OFF),
}


def stock_note(name: str, value: str) -> str:
    """Return what to tell the user about a harmless flag. Any other is refused."""
    flag = STOCK_FLAGS[name]
    if flag.harmless is not None and value.strip().lower() not in flag.harmless:
        raise ShardtrainError(f"--{name}{'' if value == 'true' else ' ' + value} is not supported: {flag.reason}")
    return f"--{name} is not needed: {flag.reason}"
