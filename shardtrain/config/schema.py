"""Every training setting. Flags, YAML keys, help and the reference page all come from this class."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal


def setting(
    default: Any,
    help: str,
    *,
    section: str | None = None,
    at_least: float | None = None,
    above: float | None = None,
    at_most: float | None = None,
    aliases: tuple[str, ...] = (),
    secret: bool = False,
) -> Any:
    """`section` starts a new heading, which lasts until the next. A secret is never written anywhere."""
    limits = {"at_least": at_least, "above": above, "at_most": at_most}
    return field(
        default=default,
        repr=not secret,
        metadata={"help": help, "section": section, "aliases": aliases, "secret": secret, **limits},
    )


@dataclass(frozen=True)
class TrainConfig:
    """The defaults here are those of diffusers' train_controlnet.py. Families and methods change a few."""

    pretrained_model_name_or_path: str | None = setting(
        None,
        "The base model: a diffusers folder, a Hub id, or a single .safetensors or .ckpt file.",
        section="Model",
    )
    method: Literal["controlnet", "full", "lora", "textual_inversion"] = setting("controlnet", "What to train.")
    revision: str | None = setting(None, "The Hub branch, tag or commit of the base model.")
    variant: str | None = setting(None, "The variant of the base model's weight files, such as fp16.")
    cache_dir: str | None = setting(None, "Where Hub downloads are kept.")
    single_file_config: str | None = setting(
        None,
        "For a single-file model: a pipeline folder or Hub id with its configs. By default diffusers infers it.",
    )
    pretrained_vae_model_name_or_path: str | None = setting(None, "A VAE to use instead of the base model's.")
    upcast_vae: bool = setting(
        False, "Run the VAE in fp32, as diffusers' SDXL scripts do. Under fp16, one marked force_upcast always does."
    )
    tokenizer_name: str | None = setting(None, "A tokenizer to use instead of the base model's first.")
    max_sequence_length: int = setting(77, "How many tokens of a caption T5 reads.", at_least=1, at_most=512)
    model_config_name_or_path: str | None = setting(
        None, "The config of a UNet2DModel to train from scratch, instead of a base model."
    )
    ddpm_num_steps: int = setting(1000, "The timesteps of a model trained from scratch.", at_least=1)
    ddpm_beta_schedule: Literal["linear", "scaled_linear", "squaredcos_cap_v2", "sigmoid"] = setting(
        "linear", "The noise schedule of a model trained from scratch."
    )

    train_data_dir: str | None = setting(
        None, "A folder of images, with or without a metadata file; or of tar shards.", section="Data"
    )
    jsonl_for_train: str | None = setting(None, "A metadata file (JSON Lines or CSV) of any name.")
    dataset_name: str | None = setting(None, "A `datasets` data set: a Hub id, Parquet files or a save_to_disk folder.")
    dataset_config_name: str | None = setting(None, "The configuration of that data set.")
    image_column: str = setting("image", "The column with the images. `file_name` is found too.")
    caption_column: str = setting("text", "The column with a caption, or a list to choose from.")
    conditioning_image_column: str = setting("conditioning_image", "The column with the conditioning images.")
    conditioning_data_dir: str | None = setting(None, "A folder of conditioning images named like the images.")
    default_caption: str | None = setting(None, "The caption of samples that have none. May be empty.")
    metadata_encoding: str | None = setting(
        None, "The code page of metadata and caption files that are not Unicode, such as cp1251."
    )
    max_train_samples: int | None = setting(None, "Use only this many samples, chosen by the seed.", at_least=1)
    skip_bad_samples: bool = setting(
        False, "Leave out missing, unreadable and mismatched samples, instead of stopping."
    )
    resolution: int = setting(512, "The side of the square that images are resized and cropped to.", at_least=1)
    aspect_ratio_buckets: bool = setting(
        False, "Train each image in the shape, of at most resolution squared pixels, nearest its own."
    )
    bucket_step: int = setting(64, "The sides of buckets are multiples of this.", at_least=1)
    center_crop: bool = setting(True, "Crop the centre, not a random part.")
    random_flip: bool = setting(False, "Mirror half of the images, and their conditioning with them.")
    image_interpolation_mode: Literal["lanczos", "bilinear", "bicubic", "box", "hamming", "nearest"] = setting(
        "lanczos", "The filter for resizing."
    )
    proportion_empty_prompts: float = setting(
        0.0, "The share of captions replaced by the empty one.", at_least=0, at_most=1
    )
    dataloader_num_workers: int = setting(0, "Processes that prepare batches, for each rank.", at_least=0)
    precompute: Literal["auto", "on", "off"] = setting(
        "auto", "Encode images and captions once, instead of at every step."
    )
    precompute_dir: str | None = setting(None, "Where encodings are kept; by default in the user's cache.")

    controlnet_model_name_or_path: str | None = setting(
        None, "A ControlNet to start from. By default it is made from the denoiser.", section="ControlNet"
    )
    num_double_layers: int = setting(4, "The double-stream blocks of a new Flux ControlNet.", at_least=1)
    num_single_layers: int = setting(4, "The single-stream blocks of a new Flux ControlNet.", at_least=0)

    rank: int = setting(4, "The rank of the adapters.", section="LoRA", at_least=1)
    lora_alpha: float | None = setting(None, "Adapters are scaled by alpha / rank; by default by 1.", above=0)
    lora_dropout: float = setting(0.0, "Dropout on the adapters' input.", at_least=0, at_most=1)
    lora_layers: tuple[str, ...] = setting(
        (),
        "The ends of the names of the denoiser's layers to adapt; by default its attention projections.",
        aliases=("lora_target_modules",),
    )
    use_dora: bool = setting(False, "Train DoRA: a magnitude for each output as well.")
    lora_model_name_or_path: str | None = setting(None, "A LoRA to start from. It sets the layers, ranks and scales.")
    output_kohya_format: bool = setting(False, "Also write the LoRA with kohya's key names.")

    train_text_encoder: bool = setting(
        False, "Train the CLIP text encoders too.", section="Text encoders and DreamBooth"
    )
    text_encoder_lr: float = setting(5e-6, "Their learning rate.", above=0)
    adam_weight_decay_text_encoder: float = setting(1e-3, "Their weight decay.", at_least=0)
    instance_data_dir: str | None = setting(None, "A folder of images of the subject.")
    instance_prompt: str | None = setting(
        None, "The caption of all of them. With --caption_column, of those that have none."
    )
    with_prior_preservation: bool = setting(False, "Pair each sample with an image of the subject's class.")
    class_data_dir: str | None = setting(None, "The class images. The base model makes any that are lacking.")
    class_prompt: str | None = setting(None, "The caption of the class images.")
    num_class_images: int = setting(100, "How many class images to use.", at_least=1)
    prior_loss_weight: float = setting(1.0, "The weight of the loss on class images.", at_least=0)

    placeholder_token: str | None = setting(None, "The new word, such as <cat-toy>.", section="Textual inversion")
    initializer_token: str | None = setting(None, "A word of one token whose embedding it starts from.")
    num_vectors: int = setting(1, "How many embeddings the new word has.", at_least=1)
    learnable_property: Literal["object", "style"] = setting("object", "Chooses the caption templates.")
    repeats: int = setting(100, "How many passes over the images count as one epoch.", at_least=1)

    prediction_type: Literal["epsilon", "v_prediction"] | None = setting(
        None, "What the model predicts; by default what its scheduler says.", section="Objective"
    )
    snr_gamma: float | None = setting(None, "Min-SNR loss weighting; 5 is usual.", above=0)
    noise_offset: float = setting(0.0, "The scale of noise that is constant over each channel.", at_least=0)
    input_perturbation: float = setting(0.0, "The scale of noise added to the input but not to the target.", at_least=0)
    weighting_scheme: Literal["logit_normal", "mode", "sigma_sqrt", "cosmap", "none"] = setting(
        "logit_normal", "How flow matching samples or weights timesteps."
    )
    logit_mean: float = setting(0.0, "The mean of the logit_normal scheme.")
    logit_std: float = setting(1.0, "The deviation of the logit_normal scheme.", above=0)
    mode_scale: float = setting(1.29, "The scale of the mode scheme.")
    flow_shift: float | None = setting(
        None, "Shifts timesteps toward noise; by default the scheduler's static shift.", above=0
    )
    precondition_outputs: bool = setting(True, "Take the loss on the predicted clean latent, not on the velocity.")
    guidance_scale: float = setting(3.5, "The guidance input of a distilled Flux model.")

    seed: int | None = setting(
        None, "Decides all that is random. By default one is drawn, and recorded.", section="Optimisation"
    )
    global_batch_size: int | None = setting(
        None,
        "Samples in one update, over all ranks. The planner chooses whichever of the next two is not given.",
        at_least=1,
    )
    train_batch_size: int | None = setting(4, "Samples for each rank in one forward pass.", at_least=1)
    gradient_accumulation_steps: int | None = setting(1, "Forward passes in one update.", at_least=1)
    num_train_epochs: int = setting(1, "Passes over the data.", at_least=1, aliases=("num_epochs",))
    max_train_steps: int | None = setting(None, "Updates in all. Wins over num_train_epochs.", at_least=1)
    learning_rate: float = setting(5e-6, "The peak learning rate.", above=0)
    scale_lr: bool = setting(False, "Multiply learning rates by the global batch size.")
    lr_scheduler: Literal[
        "constant", "constant_with_warmup", "linear", "cosine", "cosine_with_restarts", "polynomial"
    ] = setting("constant", "The schedule, as in diffusers. It moves once an update.")
    lr_warmup_steps: int = setting(500, "Updates of warm-up. The constant schedule has none.", at_least=0)
    lr_num_cycles: int = setting(1, "The cycles of cosine_with_restarts.", at_least=1)
    lr_power: float = setting(1.0, "The power of the polynomial schedule.", above=0)
    adam_beta1: float = setting(0.9, "AdamW's first beta.", at_least=0, at_most=0.999999999)
    adam_beta2: float = setting(0.999, "AdamW's second beta.", at_least=0, at_most=0.999999999)
    adam_weight_decay: float = setting(0.01, "AdamW's weight decay.", at_least=0)
    adam_epsilon: float = setting(1e-8, "AdamW's epsilon.", above=0)
    max_grad_norm: float = setting(1.0, "Clip the global gradient norm to this; 0 turns clipping off.", at_least=0)

    use_ema: bool = setting(
        False, "Keep a moving average of the weights, for validation and the result.", section="EMA"
    )
    ema_max_decay: float = setting(0.9999, "The decay that the average rises to.", at_least=0, at_most=1)
    ema_warmup: bool = setting(False, "Raise the decay as 1 - (1 + step / inv_gamma) ^ -power.")
    ema_inv_gamma: float = setting(1.0, "See ema_warmup.", above=0)
    ema_power: float = setting(0.75, "See ema_warmup.", above=0)
    ema_update_after_step: int = setting(0, "Start averaging after this many updates.", at_least=0)
    offload_ema: bool = setting(False, "Keep the average in host memory.")

    sharding_strategy: Literal["auto", "full", "grad_op", "hybrid", "none"] = setting(
        "auto", "How the trained weights are spread over the ranks.", section="Sharding, memory and speed"
    )
    shard_group_size: int | None = setting(
        None, "The ranks that share one copy under hybrid; by default a node's.", at_least=1
    )
    shard_frozen: Literal["auto", "on", "off"] = setting("auto", "Whether the frozen weights are sharded too.")
    wrap_policy: Literal["blocks", "size", "classes"] = setting("blocks", "How models are cut into FSDP units.")
    wrap_min_params: int | None = setting(
        None, "The least parameters in a unit. For the size policy the default is 100 million.", at_least=1
    )
    wrap_classes: tuple[str, ...] = setting((), "The class names for the classes policy.")
    mixed_precision: Literal["no", "bf16", "fp16"] = setting(
        "no", "The precision of computation and of frozen weights."
    )
    recompute: Literal["auto", "off", "selective", "full"] = setting(
        "auto",
        "Activation checkpointing, in frozen models too. selective keeps the results of matrix products, convolutions "
        "and attention; auto recomputes the least that fits.",
    )
    gradient_checkpointing: bool = setting(False, "The same as --recompute full.")
    defer_gradient_sync: Literal["auto", "on", "off"] = setting(
        "auto", "Accumulate whole gradients on each rank, and reduce them once an update."
    )
    cpu_offload: bool = setting(False, "Keep sharded weights, gradients and the optimizer in host memory.")
    use_8bit_adam: bool = setting(False, "Keep Adam's moments in 8 bits. Needs torchao.")
    compile: bool = setting(False, "Compile the blocks of the denoiser and the ControlNet.")
    accelerate_config: str | None = setting(None, "An accelerate config file to take FSDP settings from.")
    allow_tf32: bool = setting(False, "Allow TF32 matrix products on CUDA.")
    deterministic: bool = setting(False, "Use only repeatable kernels, so that CUDA runs are bit-identical.")

    output_dir: str = setting(
        "controlnet-model", "Where everything is written. All nodes must share it.", section="Checkpoints"
    )
    overwrite_output_dir: bool = setting(
        False, "Let a fresh run delete an earlier run's checkpoints and replace its result."
    )
    checkpointing_steps: int = setting(500, "Save every so many updates. The last is always saved.", at_least=1)
    checkpointing_minutes: float | None = setting(
        None, "Also save when this long has passed since the last save.", above=0
    )
    checkpoints_total_limit: int | None = setting(None, "Keep only the newest so many checkpoints.", at_least=1)
    milestone_steps: int | None = setting(
        None, "Every so many updates, save a checkpoint that is never removed.", at_least=1
    )
    checkpoint_format: Literal["sharded", "diffusers"] = setting(
        "sharded", "With diffusers, each checkpoint is gathered as it is saved."
    )
    save_weight_dtype: Literal["fp32", "fp16", "bf16"] = setting(
        "fp32", "The dtype of the trained weights in the result."
    )
    async_checkpointing: bool = setting(True, "Write checkpoints while training goes on.")
    resume_from_checkpoint: str | None = setting(None, "latest, a checkpoint's name in output_dir, or its path.")
    stop_file: str | None = setting(None, "Save and exit when this file appears; by default output_dir/STOP.")

    timeout_seconds: float = setting(1800.0, "End the job when a rank makes no progress for this long.", at_least=5)

    validation_prompt: tuple[str, ...] = setting(
        (),
        "Prompts to make images of during training.",
        section="Validation",
        aliases=("validation_prompts",),
    )
    validation_image: tuple[str, ...] = setting((), "Their conditioning images: one for each prompt, or one for all.")
    num_validation_images: int = setting(4, "Images for each prompt.", at_least=0, aliases=("eval_batch_size",))
    validation_samples: int = setting(
        0, "Hold this many samples out of training, and report the loss on them.", at_least=0
    )
    validation_steps: int = setting(100, "Validate every so many updates.", at_least=1)
    validation_epochs: int | None = setting(
        None, "Validate every so many epochs instead.", at_least=1, aliases=("save_images_epochs",)
    )
    validate_at_start: bool = setting(False, "Also validate before the first update.")
    validation_inference_steps: int | None = setting(
        None,
        "Denoising steps for an image; by default the pipeline's.",
        at_least=1,
        aliases=("ddpm_num_inference_steps",),
    )
    validation_mode: Literal["auto", "summon", "sharded"] = setting(
        "auto", "Gather whole models on each rank, or run the sharded ones in lockstep."
    )

    report_to: tuple[Literal["tensorboard", "wandb", "mlflow", "none"], ...] = setting(
        ("tensorboard",),
        "The trackers. metrics.jsonl is always written.",
        section="Reporting",
        aliases=("logger",),
    )
    logging_dir: str = setting("logs", "The trackers' folder, within output_dir.")
    tracker_project_name: str = setting("shardtrain", "The project's name in the trackers.")
    profile: bool = setting(False, "Write a torch.profiler trace of two updates to output_dir/profile.json.")
    peak_tflops: float | None = setting(
        None, "A device's peak, for reporting utilisation. Known for A100, H100 and H200.", above=0
    )
    push_to_hub: bool = setting(False, "Upload the result and its model card.")
    hub_model_id: str | None = setting(None, "The repository; by default named like output_dir.")
    hub_private_repo: bool = setting(False, "Create it as private.")
    hub_token: str | None = setting(None, "A token for the upload. `hf auth login` or HF_TOKEN is safer.", secret=True)

    @property
    def stop_path(self) -> Path:
        return Path(self.stop_file or Path(self.output_dir, "STOP"))

    @property
    def run_seed(self) -> int:
        assert self.seed is not None, "the seed is settled before anything is drawn"
        return self.seed
