"""The settings that say what a run leaves and reports."""

from dataclasses import dataclass
from typing import Literal

from shardtrain.config.options import setting, settings_group

# What --keep_best takes beside the metrics of samples.
HELD_OUT_LOSSES = ("validation_loss", "denoising_loss")


@settings_group("Checkpoints", changes_result=False)
@dataclass(frozen=True)
class CheckpointSettings:
    """Saving, resuming and stopping."""

    output_dir: str = setting("controlnet-model", "The run's folder, which all nodes must share.", path=True)
    overwrite_output_dir: bool = setting(
        False, "Let a fresh run delete an earlier run's checkpoints and replace its result.", recorded="never"
    )
    checkpointing_steps: int = setting(500, "Updates between checkpoints.", at_least=1)
    checkpointing_minutes: float | None = setting(None, "Also save after this many minutes.", above=0)
    checkpoints_total_limit: int | None = setting(None, "How many checkpoints to keep.", at_least=1)
    milestone_steps: int | None = setting(None, "Updates between checkpoints that are never deleted.", at_least=1)
    checkpoint_format: Literal["sharded", "diffusers"] = setting(
        "sharded", "diffusers adds stock model folders to each checkpoint."
    )
    save_weight_dtype: Literal["fp32", "fp16", "bf16"] = setting(
        "fp32", "The dtype of the trained weights in the result."
    )
    async_checkpointing: bool = setting(True, "Write checkpoints in the background.")
    resume_from_checkpoint: str | None = setting(
        None, "latest, best, a checkpoint's name in output_dir, or its path.", path=True, recorded="never"
    )
    stop_file: str | None = setting(
        None, "Save and exit when this file appears; by default output_dir/STOP.", path=True, recorded="never"
    )

    timeout_seconds: float = setting(1800.0, "End the job when a rank makes no progress for this long.", at_least=5)


@settings_group("Validation", changes_result=False)
@dataclass(frozen=True)
class ValidationSettings:
    """Samples, their scores, and the held-out loss."""

    validation_prompt: tuple[str, ...] = setting(
        (),
        "Prompts to sample during training.",
        aliases=("validation_prompts",),
    )
    validation_image: tuple[str, ...] = setting(
        (),
        "The conditioning image, reference, IP-Adapter's picture or first frame for each prompt, or one for all. "
        "Commas join several references.",
        aliases=("val_image_url", "val_image_url_or_path"),
        path=True,
    )
    num_validation_images: int = setting(
        4, "Images for each prompt.", at_least=0, aliases=("eval_batch_size",), at_most=10**4
    )
    validation_samples: int = setting(0, "Samples to hold out for a validation loss.", at_least=0)
    validation_steps: int = setting(
        100,
        "Updates between validations.",
        at_least=1,
        idle_with=("validation_epochs",),
        displaces=("validation_epochs",),
    )
    validation_epochs: int | None = setting(
        None, "Epochs between validations, instead.", at_least=1, aliases=("save_images_epochs",)
    )
    validate_at_start: bool = setting(False, "Also validate before the first update.")
    validation_inference_steps: int | None = setting(
        None,
        "Denoising steps; by default the pipeline's.",
        at_least=1,
        aliases=("ddpm_num_inference_steps",),
        at_most=10**6,
    )
    validation_guidance_scale: float | None = setting(
        None, "The guidance of validation and class images; by default the pipeline's, and 3.5 for Flux.", at_least=0
    )
    validation_negative_prompt: str | None = setting(
        None, "The negative prompt of validation and class images.", idle_with=("algorithm dmd2",)
    )
    validation_size: tuple[int, ...] = setting(
        (), "Width and height; by default as in training.", at_least=1, at_most=16384
    )
    validation_mode: Literal["auto", "summon", "sharded"] = setting(
        "auto", "Gather whole models on each rank, or run the sharded ones in lockstep."
    )
    validation_metrics: tuple[str, ...] = setting(
        (), "Scores of the samples: kid, similarity, control, or any reward.", decides_layout=True
    )
    metric_model: str = setting(
        "facebook/dinov2-small",
        "The DINOv2 on whose features kid and similarity are taken, as a folder or a Hub id.",
        path=True,
        needs=("validation_metrics",),
        decides_layout=True,
    )
    keep_best: str | None = setting(
        None,
        "Save whenever this improves, and keep that checkpoint: validation_loss, denoising_loss, or one of "
        "--validation_metrics.",
    )

    @property
    def best_metric(self) -> str:
        """The score of --keep_best, which may also be spelled as in metrics.jsonl. It is empty without that flag."""
        name = (self.keep_best or "").strip().lower()
        return name if name in HELD_OUT_LOSSES else name.removeprefix("validation_")


@settings_group("Reporting", changes_result=False)
@dataclass(frozen=True)
class ReportingSettings:
    """Trackers, profiling and the Hub."""

    report_to: tuple[Literal["tensorboard", "wandb", "mlflow", "none"], ...] = setting(
        ("tensorboard",),
        "The trackers. metrics.jsonl is always written.",
        aliases=("logger",),
    )
    logging_dir: str = setting("logs", "The trackers' folder, relative to output_dir.", path=True)
    tracker_project_name: str = setting(
        "shardtrain", "The project's name in the trackers.", names_folder=True, aliases=("tracker_name",)
    )
    run_name: str | None = setting(None, "The run's name in the trackers; by default that of output_dir.")
    profile: bool = setting(False, "Write a torch.profiler trace of two updates to output_dir/profile.json.")
    peak_tflops: float | None = setting(
        None, "A device's peak, for reporting utilisation. Known for A100, H100 and H200.", above=0
    )
    push_to_hub: bool = setting(False, "Upload the result and its model card.")
    hub_model_id: str | None = setting(
        None, "The repository; by default named like output_dir.", needs=("push_to_hub",)
    )
    hub_private_repo: bool = setting(False, "Create it as private.", needs=("push_to_hub",))
    hub_token: str | None = setting(
        None, "A token for the upload. `hf auth login` or HF_TOKEN is safer.", secret=True, needs=("push_to_hub",)
    )
