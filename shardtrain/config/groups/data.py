"""The settings that say what the samples are."""

from dataclasses import dataclass
from typing import Literal

from shardtrain.config.options import setting, settings_group


@settings_group("Data")
@dataclass(frozen=True)
class DataSource:
    """Where the samples are."""

    train_data_dir: str | None = setting(
        None,
        "A folder of images, videos or tar shards.",
        path=True,
        per_source=True,
        locates="data",
    )
    jsonl_for_train: str | None = setting(
        None, "A JSON, JSON Lines or CSV metadata file.", path=True, per_source=True, locates="data"
    )
    dataset_name: str | None = setting(
        None,
        "A Hub data set, Parquet files or a save_to_disk folder.",
        path=True,
        per_source=True,
        locates="data",
    )
    instance_data_dir: str | None = setting(
        None, "For DreamBooth: a folder of images of the subject.", path=True, per_source=True, locates="data"
    )
    prompt_file: str | None = setting(
        None, "A text file of prompts, one a line.", path=True, per_source=True, locates="data"
    )
    datasets: tuple[dict, ...] = setting((), "Sources to mix, each with its own data settings and `weight`.")


@settings_group("Data")
@dataclass(frozen=True)
class DataSettings(DataSource):
    """How samples are read, cut and encoded."""

    dataset_config_name: str | None = setting(
        None, "The configuration of --dataset_name.", needs=("dataset_name",), per_source=True
    )
    dataset_split_name: str | None = setting(
        None, 'The split of --dataset_name; by default "train".', needs=("dataset_name",), per_source=True
    )
    image_column: str = setting(
        "image",
        "The column of images or videos.",
        aliases=("video_column", "edited_image_column"),
        per_source=True,
    )
    reference_image_column: tuple[str, ...] = setting(
        ("reference_image",),
        "The columns of reference images, or of an IP-Adapter's prompt pictures.",
        aliases=("cond_image_column",),
        usually_one=True,
        idle_with=("reference_data_dir",),
        recorded="if set",
        per_source=True,
    )
    reference_data_dir: str | None = setting(
        None, "A folder of those, named like the images.", path=True, per_source=True, locates="data"
    )
    num_frames: tuple[int, ...] = setting(
        (),
        "Clip lengths. Each video trains at the longest that it fills.",
        at_least=1,
        at_most=1025,
        per_source=True,
        decides_layout=True,
    )
    fps: float | None = setting(
        None,
        "The frame rate to train at; by default the model's.",
        at_least=1,
        at_most=240,
        per_source=True,
    )
    caption_column: str = setting(
        "text",
        "The column of captions.",
        aliases=("edit_prompt_column",),
        idle_with=("instance_data_dir",),
        recorded="if set",
        per_source=True,
    )
    default_caption: str | None = setting(None, "The caption of samples that have none. May be empty.", per_source=True)
    metadata_encoding: str | None = setting(
        None, "The code page of non-Unicode text files, such as cp1251.", per_source=True
    )
    max_train_samples: int | None = setting(
        None, "Use only this many samples, chosen by the seed.", at_least=1, per_source=True
    )
    folder_repeats: bool = setting(
        False,
        "Repeat the images in a folder N_name N times, up to 1,000.",
        per_source=True,
    )
    skip_bad_samples: bool = setting(False, "Skip missing, unreadable and mismatched samples.", per_source=True)
    lazy_scan: bool = setting(
        False,
        "Check only image headers, and replace bad samples during training.",
        per_source=True,
    )
    trust_index: bool = setting(
        False,
        "Assume that the data has not changed since it was indexed.",
        per_source=True,
        changes_result=False,
    )
    resolution: int = setting(
        512,
        "The side of the square training images.",
        at_least=1,
        at_most=16384,
        per_source=True,
        decides_layout=True,
    )
    aspect_ratio_buckets: bool = setting(
        False,
        "Train each image near its own aspect ratio.",
        recorded="if set",
        per_source=True,
    )
    use_aspect_ratio_buckets: bool = setting(False, "The same as --aspect_ratio_buckets.", recorded="never")
    bucket_list: str | None = setting(
        None,
        'Buckets as height,width pairs: "1024,1024;768,1360". --aspect_ratio_buckets takes it too.',
        needs=("aspect_ratio_buckets",),
        per_source=True,
    )
    bucket_step: int = setting(
        64,
        "The sides of buckets are multiples of this.",
        at_least=1,
        needs=("aspect_ratio_buckets",),
        idle_with=("bucket_list",),
        per_source=True,
    )
    center_crop: bool = setting(True, "Crop the centre, not a random part.", per_source=True)
    random_flip: bool = setting(False, "Mirror images half of the time.", per_source=True)
    image_interpolation_mode: Literal["lanczos", "bilinear", "bicubic", "box", "hamming", "nearest"] = setting(
        "lanczos", "The filter for resizing."
    )
    proportion_empty_prompts: float = setting(
        0.0,
        "The share of captions replaced by the empty one.",
        at_least=0,
        at_most=1,
        aliases=("caption_dropout",),
        per_source=True,
    )
    shuffle_caption: bool = setting(False, "Shuffle a caption's comma-separated tags at each use.", per_source=True)
    caption_tag_dropout_rate: float = setting(
        0.0, "The chance that a tag is left out.", at_least=0, at_most=1, per_source=True
    )
    keep_tokens: int = setting(
        0, "How many tags at the start are neither shuffled nor left out.", at_least=0, per_source=True
    )
    masked_loss: bool = setting(False, "Weight the loss by each image's mask, or else by its alpha channel.")
    mask_column: str = setting(
        "mask",
        "The column of masks.",
        needs=("masked_loss",),
        idle_with=("mask_data_dir",),
        recorded="if set",
        per_source=True,
    )
    mask_data_dir: str | None = setting(
        None,
        "A folder of masks named like the images.",
        path=True,
        needs=("masked_loss",),
        per_source=True,
        locates="data",
    )
    dataloader_num_workers: int = setting(
        0,
        "Data loading processes per rank.",
        at_least=0,
        at_most=256,
        changes_result=False,
        per_node=True,
    )
    precompute: Literal["auto", "on", "off"] = setting(
        "auto", "Encode images and captions once, instead of at every step.", changes_result=False
    )
    cache_latents: bool = setting(
        False, "The same as --precompute on --center_crop, unless those are given.", recorded="never"
    )
    precompute_dir: str | None = setting(
        None, "Where to keep encodings; by default in the cache.", path=True, changes_result=False
    )


@settings_group("Text encoders and DreamBooth")
@dataclass(frozen=True)
class DreamBoothSettings:
    """The training of text encoders, and prior preservation."""

    train_text_encoder: bool = setting(False, "Train the CLIP text encoders too.")
    text_encoder_lr: float = setting(
        5e-6,
        "The text encoders' learning rate.",
        above=0,
        needs=("train_text_encoder",),
        idle_with=("optimizer prodigy",),
    )
    adam_weight_decay_text_encoder: float = setting(
        1e-3, "The text encoders' weight decay.", at_least=0, needs=("train_text_encoder",)
    )
    instance_prompt: str | None = setting(
        None, "The caption of every image. With --caption_column, of those that have none.", per_source=True
    )
    with_prior_preservation: bool = setting(False, "Pair each sample with an image of the subject's class.")
    class_data_dir: str | None = setting(
        None,
        "The class images. Missing ones are generated.",
        path=True,
        needs=("with_prior_preservation",),
        locates="class images",
    )
    class_prompt: str | None = setting(None, "The caption of the class images.", needs=("with_prior_preservation",))
    num_class_images: int = setting(
        100, "How many class images to use.", at_least=1, at_most=10**6, needs=("with_prior_preservation",)
    )
    prior_loss_weight: float = setting(
        1.0, "The weight of the loss on class images.", at_least=0, needs=("with_prior_preservation",)
    )
