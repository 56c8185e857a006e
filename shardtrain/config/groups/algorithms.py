"""The settings of the built-in algorithms and rewards."""

from dataclasses import dataclass

from shardtrain.config.options import setting, settings_group


@settings_group("Distillation")
@dataclass(frozen=True)
class Dmd2Settings:
    """The student, its teacher and its critic."""

    student_steps: int = setting(4, "The denoising steps of the distilled model.", at_least=1, at_most=8)
    teacher_guidance_scale: float | None = setting(
        None, "The guidance that is distilled; by default the stock pipeline's.", at_least=1
    )
    critic_learning_rate: float | None = setting(None, "The critic's rate; by default --learning_rate.", above=0)
    critic_updates: int = setting(5, "The critic's steps for each of the student's.", at_least=1, at_most=100)


@settings_group("Preferences")
@dataclass(frozen=True)
class DpoSettings:
    """Where the rejected pictures are, and how hard they are pushed away."""

    rejected_image_column: str = setting(
        "rejected_image", "The column with the rejected pictures.", idle_with=("rejected_data_dir",), per_source=True
    )
    rejected_data_dir: str | None = setting(
        None, "A folder of rejected pictures named like the preferred.", path=True, per_source=True, locates="data"
    )
    beta_dpo: float | None = setting(
        None,
        "How close the model stays to its start: by default 2500, 5000 for SDXL, which halves it, and 100 for flows.",
        above=0,
    )
    supervised_weight: float = setting(0.0, "The weight of the ordinary loss on the preferred picture.", at_least=0)
    is_turbo: bool = setting(False, "Train only the four timesteps of SDXL-Turbo.")
    random_crop: bool = setting(False, "The same as --center_crop false.", recorded="never")
    no_hflip: bool = setting(False, "The same as --random_flip false.", recorded="never")


@settings_group("Rewards")
@dataclass(frozen=True)
class RolloutSettings:
    """The samples that an update makes, and what scores them."""

    reward: tuple[str, ...] = setting((), "What to raise, each as NAME or NAME:WEIGHT: jpeg_size or clip.")
    samples_per_prompt: int = setting(
        8, "The samples that are compared for each prompt.", at_least=2, at_most=1024, decides_layout=True
    )
    sampling_steps: int = setting(10, "The denoising steps of each sample.", at_least=1, at_most=1000)


@settings_group("Rewards")
@dataclass(frozen=True)
class NftSettings:
    nft_beta: float = setting(1.0, "How far the implied good and bad models lie from the one that samples.", above=0)


@settings_group("Rewards")
@dataclass(frozen=True)
class ClipSettings:
    reward_model: str | None = setting(
        None, "For the reward clip: a CLIP-style model, as a folder or a Hub id.", path=True, decides_layout=True
    )
