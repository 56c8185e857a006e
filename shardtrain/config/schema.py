"""These are the settings that every run has. Flags, YAML keys, help and the reference page are all made from them.

A family, a method or an optimizer brings dataclasses of its own, whose fields are flattened into the same flags.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Literal, TypeVar

from shardtrain.config.options import setting, settings_group
from shardtrain.utils.errors import ShardtrainError

Group = TypeVar("Group")
# Which files count as samples. Checkpoints record it, and a resumed run keeps its own. docs/data.md lists the changes.
READING_VERSION = 2
# What each entry of `datasets` may set for itself, besides its `weight`.
SOURCE_SETTINGS = (
    *("train_data_dir", "jsonl_for_train", "dataset_name", "dataset_config_name", "instance_data_dir", "repeats"),
    *("image_column", "metadata_encoding", "max_train_samples", "folder_repeats", "skip_bad_samples", "lazy_scan"),
    *("resolution", "aspect_ratio_buckets", "bucket_list", "bucket_step", "center_crop", "random_flip"),
    *("caption_column", "default_caption", "instance_prompt", "proportion_empty_prompts"),
    *("shuffle_caption", "caption_tag_dropout_rate", "keep_tokens", "mask_column", "mask_data_dir"),
    *("conditioning_image_column", "conditioning_data_dir", "reference_image_column", "reference_data_dir"),
    *("num_frames", "fps", "trust_index"),
)


@settings_group("Model")
@dataclass(frozen=True)
class ModelSource:
    """These say where the base model is. They are needed first, since the other defaults depend on its family."""

    pretrained_model_name_or_path: str | None = setting(
        None, "The base model: a diffusers folder, a Hub id, or a single .safetensors or .ckpt file.", path=True
    )
    revision: str | None = setting(None, "The Hub branch, tag or commit of the base model.")
    variant: str | None = setting(None, "The variant of the base model's weight files, such as fp16.")
    cache_dir: str | None = setting(None, "Where Hub downloads are kept.", path=True)
    single_file_config: str | None = setting(
        None,
        "For a single-file model: a pipeline folder or Hub id with its configs. By default diffusers infers it.",
        path=True,
    )
    denoiser_name_or_path: str | None = setting(
        None, "A UNet or transformer to use instead of the base model's: a folder, a Hub id or a file.", path=True
    )
    pretrained_vae_model_name_or_path: str | None = setting(
        None, "A VAE to use instead of the base model's.", path=True
    )
    tokenizer_name: str | None = setting(None, "A tokenizer to use instead of the base model's first.", path=True)
    model_config_name_or_path: str | None = setting(
        None, "The config of a UNet2DModel to train from scratch, instead of a base model.", path=True
    )
    ddpm_num_steps: int = setting(1000, "The timesteps of a model trained from scratch.", at_least=1, at_most=10**6)
    ddpm_beta_schedule: Literal["linear", "scaled_linear", "squaredcos_cap_v2", "sigmoid"] = setting(
        "linear", "The noise schedule of a model trained from scratch."
    )


@settings_group("Data")
@dataclass(frozen=True)
class DataSource:
    """These say where the samples are."""

    train_data_dir: str | None = setting(
        None, "A folder of images, with or without a metadata file; or of tar shards.", path=True
    )
    jsonl_for_train: str | None = setting(None, "A metadata file (JSON Lines or CSV) of any name.", path=True)
    dataset_name: str | None = setting(
        None, "A `datasets` data set: a Hub id, Parquet files or a save_to_disk folder.", path=True
    )
    instance_data_dir: str | None = setting(None, "For DreamBooth: a folder of images of the subject.", path=True)
    datasets: tuple[dict, ...] = setting(
        (), "Several sources to mix, each a mapping of its own data settings, and `repeats` or `weight`."
    )


@settings_group("Model")
@dataclass(frozen=True)
class TrainConfig(DataSource, ModelSource):
    """The defaults here are those of diffusers' train_controlnet.py. Families and methods change a few."""

    method: str = setting("controlnet", "What to train: controlnet, full, lora or textual_inversion.")
    plugin: tuple[str, ...] = setting(
        (), "A Python file or module that adds families, methods, optimizers or transforms. It is run.", path=True
    )
    upcast_vae: bool = setting(
        False, "Run the VAE in fp32, as diffusers' SDXL scripts do. Under fp16, one marked force_upcast always does."
    )

    dataset_config_name: str | None = setting(None, "The configuration of --dataset_name.", section="Data")
    image_column: str = setting(
        "image", "The column with the images or videos. `file_name` is found too.", aliases=("video_column",)
    )
    reference_image_column: tuple[str, ...] = setting(
        ("reference_image",),
        "The columns with each sample's reference images: one in each, or a list.",
        aliases=("cond_image_column",),
        usually_one=True,
    )
    reference_data_dir: str | None = setting(None, "A folder of reference images named like the images.", path=True)
    num_frames: tuple[int, ...] = setting(
        (), "The lengths of clips. Each video is trained at the longest that it fills.", at_least=1, at_most=1025
    )
    fps: float | None = setting(
        None, "The frame rate that videos are resampled to; by default the model's.", at_least=1, at_most=240
    )
    caption_column: str = setting("text", "The column with a caption, or a list to choose from.")
    default_caption: str | None = setting(None, "The caption of samples that have none. May be empty.")
    metadata_encoding: str | None = setting(
        None, "The code page of metadata and caption files that are not Unicode, such as cp1251."
    )
    max_train_samples: int | None = setting(None, "Use only this many samples, chosen by the seed.", at_least=1)
    folder_repeats: bool = setting(
        False, "Count each image in a folder named N_name N times in an epoch, as kohya does. N is at most 1,000."
    )
    skip_bad_samples: bool = setting(
        False, "Leave out missing, unreadable and mismatched samples, instead of stopping."
    )
    lazy_scan: bool = setting(
        False, "Read only the images' headers before training, and replace a sample that then turns out to be bad."
    )
    trust_index: bool = setting(False, "Take the data to be as it was when it was last indexed, without looking.")
    resolution: int = setting(
        512, "The side of the square that images are resized and cropped to.", at_least=1, at_most=16384
    )
    aspect_ratio_buckets: bool = setting(
        False,
        "Train each image in the shape, of at most resolution squared pixels, nearest its own.",
    )
    use_aspect_ratio_buckets: bool = setting(False, "The same as --aspect_ratio_buckets.")
    bucket_list: str | None = setting(
        None,
        'The buckets to use, as height,width pairs like "1024,1024;768,1360". --aspect_ratio_buckets takes it too.',
    )
    bucket_step: int = setting(64, "The sides of buckets are multiples of this.", at_least=1)
    center_crop: bool = setting(True, "Crop the centre, not a random part.")
    random_flip: bool = setting(False, "Mirror half of the images, and their conditioning with them.")
    image_interpolation_mode: Literal["lanczos", "bilinear", "bicubic", "box", "hamming", "nearest"] = setting(
        "lanczos", "The filter for resizing."
    )
    proportion_empty_prompts: float = setting(
        0.0, "The share of captions replaced by the empty one.", at_least=0, at_most=1, aliases=("caption_dropout",)
    )
    shuffle_caption: bool = setting(False, "Shuffle a caption's comma-separated tags at each use.")
    caption_tag_dropout_rate: float = setting(0.0, "The chance that a tag is left out.", at_least=0, at_most=1)
    keep_tokens: int = setting(0, "How many tags at the start are neither shuffled nor left out.", at_least=0)
    masked_loss: bool = setting(False, "Weight the loss by each image's mask, or else by its alpha channel.")
    mask_column: str = setting("mask", "The column with the masks.")
    mask_data_dir: str | None = setting(None, "A folder of masks named like the images.", path=True)
    dataloader_num_workers: int = setting(0, "Processes that prepare batches, for each rank.", at_least=0, at_most=256)
    precompute: Literal["auto", "on", "off"] = setting(
        "auto", "Encode images and captions once, instead of at every step."
    )
    cache_latents: bool = setting(False, "The same as --precompute on --center_crop, unless those are given.")
    precompute_dir: str | None = setting(None, "Where encodings are kept; by default in the user's cache.", path=True)

    train_text_encoder: bool = setting(
        False, "Train the CLIP text encoders too.", section="Text encoders and DreamBooth"
    )
    text_encoder_lr: float = setting(5e-6, "Their learning rate.", above=0)
    adam_weight_decay_text_encoder: float = setting(1e-3, "Their weight decay.", at_least=0)
    instance_prompt: str | None = setting(
        None, "The caption of every image. With --caption_column, of those that have none."
    )
    with_prior_preservation: bool = setting(False, "Pair each sample with an image of the subject's class.")
    class_data_dir: str | None = setting(
        None, "The class images. The base model makes any that are lacking.", path=True
    )
    class_prompt: str | None = setting(None, "The caption of the class images.")
    num_class_images: int = setting(100, "How many class images to use.", at_least=1, at_most=10**6)
    prior_loss_weight: float = setting(1.0, "The weight of the loss on class images.", at_least=0)

    seed: int | None = setting(
        None, "Decides all that is random. By default one is drawn, and recorded.", section="Optimisation"
    )
    global_batch_size: int | None = setting(
        None,
        "Samples in one update, over all ranks. The planner chooses whichever of the next two is not given.",
        at_least=1,
        at_most=10**6,
    )
    train_batch_size: int | None = setting(4, "Samples for each rank in one forward pass.", at_least=1, at_most=10**5)
    gradient_accumulation_steps: int | None = setting(1, "Forward passes in one update.", at_least=1, at_most=10**5)
    num_train_epochs: int = setting(1, "Passes over the data.", at_least=1, aliases=("num_epochs",), at_most=10**12)
    repeats: int = setting(1, "How many passes over the data count as one epoch.", at_least=1, at_most=10**6)
    max_train_steps: int | None = setting(
        None, "Updates in all. Wins over num_train_epochs.", at_least=1, at_most=10**12
    )
    optimizer: str = setting("adamw", "The optimizer: adamw, prodigy, adafactor or muon.")
    use_adafactor: bool = setting(False, "The same as --optimizer adafactor.", was_ignored=True)
    learning_rate: float = setting(5e-6, "The peak learning rate.", above=0)
    scale_lr: bool = setting(False, "Multiply learning rates by the global batch size.")
    lr_scheduler: Literal[
        "constant", "constant_with_warmup", "linear", "cosine", "cosine_with_restarts", "polynomial"
    ] = setting("constant", "The schedule, as in diffusers. It moves once an update.")
    lr_warmup_steps: int = setting(500, "Updates of warm-up. The constant schedule has none.", at_least=0)
    lr_num_cycles: int = setting(1, "The cycles of cosine_with_restarts.", at_least=1)
    lr_power: float = setting(1.0, "The power of the polynomial schedule.", above=0)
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
    context_parallel_size: int | None = setting(
        None,
        "The ranks that share each sample's tokens. --train_batch_size is then for each such group. By default they "
        "are divided only if nothing else fits, or if there are more ranks than samples.",
        at_least=1,
    )
    quantize_frozen: Literal["no", "int8", "fp8", "nf4"] = setting(
        "no", "Keep the large frozen weights in this format. It changes the result."
    )
    fp8_training: bool = setting(
        False,
        "Run the blocks' large matrix products in float8. It changes the result, and needs torchao.",
        aliases=("do_fp8_training",),
    )
    wrap_policy: Literal["blocks", "size", "classes"] = setting("blocks", "How models are cut into FSDP units.")
    wrap_min_params: int | None = setting(
        None, "The least parameters in a unit. For the size policy the default is 100 million.", at_least=1
    )
    wrap_classes: tuple[str, ...] = setting((), "The class names for the classes policy.")
    mixed_precision: Literal["no", "bf16", "fp16"] = setting(
        "no", "The precision of computation and of frozen weights."
    )
    recompute: Literal["auto", "off", "selective", "all_but_attention", "full"] = setting(
        "auto",
        "Activation checkpointing, in frozen models too. selective keeps the results of matrix products, convolutions "
        "and attention, and all_but_attention only attention's; auto recomputes the least that fits.",
    )
    recompute_blocks: int | None = setting(
        None,
        "Recompute only the first so many blocks of each denoiser. By default that is all of them, or with "
        "--recompute auto as few as fit.",
        at_least=1,
    )
    gradient_checkpointing: bool = setting(False, "The same as --recompute full.")
    defer_gradient_sync: Literal["auto", "on", "off"] = setting(
        "auto", "Accumulate whole gradients on each rank, and reduce them once an update."
    )
    cpu_offload: bool = setting(False, "Keep sharded weights, gradients and the optimizer in host memory.")
    compile: bool = setting(False, "Compile the blocks of the denoiser and the ControlNet.")
    cuda_graphs: Literal["auto", "on", "off"] = setting(
        "auto",
        "Replay the forward and backward pass as a CUDA graph, where no model is sharded. auto is off, since graphs "
        "have not yet run on a real GPU; `shardtrain doctor` tries them on yours.",
    )
    attention_backend: Literal["auto", "flash", "flash3", "cudnn"] = setting(
        "auto",
        "The attention kernel on CUDA. auto is flash, torch's FlashAttention-2. flash3 and cudnn are used for each "
        "shape whose gradients they get right in a check.",
    )
    accelerate_config: str | None = setting(None, "An accelerate config file to take FSDP settings from.", path=True)
    allow_tf32: bool = setting(False, "Allow TF32 matrix products on CUDA.")
    deterministic: bool = setting(False, "Use only repeatable kernels, so that CUDA runs are bit-identical.")

    output_dir: str = setting(
        "controlnet-model", "Where everything is written. All nodes must share it.", section="Checkpoints", path=True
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
    resume_from_checkpoint: str | None = setting(
        None, "latest, a checkpoint's name in output_dir, or its path.", path=True
    )
    stop_file: str | None = setting(
        None, "Save and exit when this file appears; by default output_dir/STOP.", path=True
    )

    timeout_seconds: float = setting(1800.0, "End the job when a rank makes no progress for this long.", at_least=5)

    validation_prompt: tuple[str, ...] = setting(
        (),
        "Prompts to make images of during training.",
        section="Validation",
        aliases=("validation_prompts",),
    )
    validation_image: tuple[str, ...] = setting(
        (),
        "The conditioning image, reference or first frame for validation: one for each prompt, or one for all. "
        "Commas join several references.",
        path=True,
    )
    num_validation_images: int = setting(
        4, "Images for each prompt.", at_least=0, aliases=("eval_batch_size",), at_most=10**4
    )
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
        at_most=10**6,
    )
    validation_guidance_scale: float | None = setting(
        None, "The guidance of validation and class images; by default the pipeline's, and 3.5 for Flux.", at_least=0
    )
    validation_negative_prompt: str | None = setting(None, "What validation and class images are guided away from.")
    validation_size: tuple[int, ...] = setting(
        (), "The width and height of validation images; by default as in training.", at_least=1, at_most=16384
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
    logging_dir: str = setting("logs", "The trackers' folder, within output_dir.", path=True)
    tracker_project_name: str = setting("shardtrain", "The project's name in the trackers.", names_folder=True)
    run_name: str | None = setting(None, "The run's name in the trackers; by default that of output_dir.")
    profile: bool = setting(False, "Write a torch.profiler trace of two updates to output_dir/profile.json.")
    peak_tflops: float | None = setting(
        None, "A device's peak, for reporting utilisation. Known for A100, H100 and H200.", above=0
    )
    push_to_hub: bool = setting(False, "Upload the result and its model card.")
    hub_model_id: str | None = setting(None, "The repository; by default named like output_dir.")
    hub_private_repo: bool = setting(False, "Create it as private.")
    hub_token: str | None = setting(None, "A token for the upload. `hf auth login` or HF_TOKEN is safer.", secret=True)

    # The settings of this run's family, method and optimizer.
    groups: tuple[Any, ...] = field(default=(), kw_only=True)
    # The names of those that the user gave, as against defaults.
    given: frozenset[str] = field(default=frozenset(), kw_only=True)
    reading_version: int = field(default=READING_VERSION, kw_only=True)

    def of(self, group: type[Group]) -> Group:
        """Return the values of a settings dataclass that one of this run's components owns."""
        for values in self.groups:
            if type(values) is group:
                return values
        raise ShardtrainError(f"{group.__name__} is not among the `settings_groups` of this run's components")

    def flat(self) -> dict[str, Any]:
        """Return every setting of this run by its flag's name."""
        return {
            each.name: getattr(part, each.name)
            for part in (self, *self.groups)
            for each in fields(part)
            if each.metadata
        }

    @property
    def bucket_sizes(self) -> tuple[tuple[int, int], ...]:
        """Return the widths and heights of --bucket_list."""
        pairs = [pair.split(",") for pair in (self.bucket_list or "").split(";") if pair.strip()]
        return tuple((int(width), int(height)) for height, width in pairs) if self.aspect_ratio_buckets else ()

    @property
    def wants_cuda_graphs(self) -> bool:
        """Whether to try graphs. `auto` does not, until they have passed on a real GPU."""
        return self.cuda_graphs == "on"

    @property
    def stop_path(self) -> Path:
        return Path(self.stop_file or Path(self.output_dir, "STOP"))


def group_from(group: type[Group], settings: Mapping[str, Any]) -> Group:
    """Fill a settings dataclass with those of `settings` that are its own."""
    return group(**{each.name: settings[each.name] for each in fields(group) if each.name in settings})  # type: ignore[arg-type]
