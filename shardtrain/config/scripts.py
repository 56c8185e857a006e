"""diffusers' example scripts whose command lines do not run here as they are, and the flags that give each away."""

from collections.abc import Iterable
from typing import NamedTuple

from shardtrain.utils.errors import ShardtrainError


class Script(NamedTuple):
    # The folder or the file under diffusers' examples/, and its flags that no script which runs here has.
    name: str
    flags: str
    # The end of the sentence that the user is told.
    advice: str

    def error(self, flag: str) -> ShardtrainError:
        return ShardtrainError(f"--{flag} is a flag of diffusers' {self.name}, which {self.advice}")


def _not_replaced(name: str, flags: str, nearest: str = "") -> Script:
    return Script(name, flags, f"shardtrain does not replace{nearest and f'; {nearest}'}")


def _by_flag(scripts: Iterable[Script]) -> dict[str, Script]:
    return {flag: script for script in scripts for flag in script.flags.split()}


_SUBJECTS = "--method lora or textual_inversion learns a subject"
_DMD2 = "--algorithm dmd2 distils a model to a few steps"
_WAN = "the video models that it trains are Wan's"

# None of these flags is taken.
OTHER_SCRIPTS = _by_flag(
    (
        _not_replaced(
            "advanced_diffusion_training",
            "token_abstraction num_new_tokens_per_abstraction initializer_concept train_text_encoder_ti enable_t5_ti "
            "train_text_encoder_ti_frac train_text_encoder_frac train_transformer_frac lora_unet_blocks use_blora",
            "--method lora and textual_inversion train a LoRA and a new word in separate runs",
        ),
        _not_replaced(
            "amused",
            "instance_data_dataset instance_data_image split_vae_encode min_masking_rate cond_dropout_prob use_lora "
            "text_encoder_use_lora image_key prompt_key prompt_prefix",
        ),
        _not_replaced(
            "cogvideo",
            "instance_data_root id_token validation_prompt_separator num_validation_videos use_dynamic_cfg "
            "max_num_frames skip_frames_start skip_frames_end video_reshape_mode noised_image_dropout",
            _WAN,
        ),
        _not_replaced(
            "consistency_distillation",
            "pretrained_teacher_model teacher_revision w_min w_max num_ddim_timesteps unet_time_cond_proj_dim "
            "timestep_scaling_factor cast_teacher_unet",
            _DMD2,
        ),
        _not_replaced(
            "cosmos",
            "conditional_frame_timestep conditional_frames_probs cfg_dropout_prob checkpointing_epochs scheduler_f_max "
            "scheduler_f_min scheduler_warm_up_steps num_training_steps do_final_eval",
            _WAN,
        ),
        _not_replaced("custom_diffusion", "modifier_token real_prior freeze_model hflip noaug", _SUBJECTS),
        _not_replaced(
            "custom_diffusion and multi_subject_dreambooth",
            "concepts_list validation_number_images",
            "`datasets` in a config lists several subjects",
        ),
        _not_replaced("discrete_diffusion", "model_name_or_path text_column use_dummy_data block_length lambda_conf"),
        _not_replaced(
            "kandinsky2_2 and wuerstchen", "pretrained_decoder_model_name_or_path pretrained_prior_model_name_or_path"
        ),
        _not_replaced(
            "t2i_adapter", "adapter_model_name_or_path detection_resolution", "--method controlnet takes the same data"
        ),
        _not_replaced(
            "vqgan",
            "vae_loss timm_model_backend timm_model_layers timm_model_offset discriminator_config_name_or_path "
            "discr_learning_rate discr_lr_scheduler log_grad_norm_steps",
        ),
        _not_replaced("DreamBooth script for Lumina2", "system_prompt"),
        _not_replaced("DreamBooth script for Krea 2", "validation_model_path validation_num_inference_steps"),
        _not_replaced(
            "DreamBooth script for Ideogram 4", "upsample_prompt prompt_enhancer_head_id disable_training_autocast"
        ),
        _not_replaced(
            "Flax scripts",
            "from_pt controlnet_from_pt controlnet_revision ccache load_from_disk streaming use_auth_token "
            "pretrained_vae_name_or_path",
            "it takes the flags of the PyTorch script beside each",
        ),
        _not_replaced("autoencoderkl", "disc_learning_rate disc_start disc_loss rec_loss kl_scale decoder_only"),
        _not_replaced("autoencoder_rae", "encoder_name_or_path encoder_type noise_tau reconstruction_loss_type"),
        _not_replaced(
            "consistency_training",
            "dataset_image_column_name discretization_s_0 discretization_s_1 noise_precond_type input_precond_type",
            _DMD2,
        ),
        _not_replaced("diffusion_orpo", "beta_orpo per_gpu_batch_size", "--algorithm dpo learns from the same pairs"),
        _not_replaced("colossalai", "placement", "--method full shards the same training"),
        _not_replaced("intel_opts", "do_quantization do_distillation"),
        _not_replaced("pytorch_xla", "loader_prefetch_size device_prefetch_size measure_start_step print_loss"),
        _not_replaced("multi_subject_dreambooth_inpainting", "checkpointing_from validation_from report_to_wandb"),
        _not_replaced("gligen", "data_path image_path"),
        _not_replaced("lpl", "use_lpl lpl_weight"),
        _not_replaced("realfill", "unet_learning_rate wandb_project_name", "--method lora trains inpainting models"),
        _not_replaced("script for SANA-Sprint", "file_path scm_lambda adv_lambda ladd_multi_scale", _DMD2),
        _not_replaced("scheduled_huber_loss_training", "huber_schedule"),
        Script(
            "ip_adapter",
            "image_encoder_path data_json_file data_root_path pretrained_ip_adapter_path",
            "runs here, but for Plus and FaceID, as --method ip_adapter with --image_encoder_name_or_path, "
            "--jsonl_for_train, --train_data_dir and --image_column image_file",
        ),
        Script(
            "multi_token_textual_inversion",
            "num_vec_per_token progressive_tokens vector_shuffle",
            "runs here, without progressive or shuffled tokens, as --method textual_inversion with --num_vectors",
        ),
        Script(
            "train_controlnet_webdataset.py",
            "eval_shards_path_or_url control_type old_style_controlnet",
            "runs here with --train_data_dir, a folder of the tar shards, and --conditioning_transform",
        ),
        Script("WebDataset scripts", "train_shards_path_or_url", "read tar shards as --train_data_dir does here"),
        Script(
            "flux_lora_quantization and sd3_lora_colab",
            "data_df_path quantized_model_path",
            "run here as --method lora with --precompute on and --quantize_frozen nf4",
        ),
    )
)

# These flags are taken, in a command line that says which method it means.
NEEDING_A_METHOD = _by_flag(
    (
        Script(
            "instruct_pix2pix",
            "original_image_column edited_image_column edit_prompt_column val_image_url val_image_url_or_path "
            "vae_precision",
            "runs here with --method full --concat_conditioning added",
        ),
        Script(
            "flux-control",
            "log_dataset_samples only_target_transformer_blocks use_lora_bias gaussian_init_lora train_norm_layers",
            "runs here with --concat_conditioning and --method full or lora added",
        ),
    )
)
