"""The flags of diffusers' example scripts, with their defaults. Each script lists what those above it lack."""

SCRIPTS = {
    "train_controlnet.py": """
        pretrained_model_name_or_path controlnet_model_name_or_path revision variant tokenizer_name
        output_dir=controlnet-model cache_dir seed resolution=512 train_batch_size=4 num_train_epochs=1
        max_train_steps checkpointing_steps=500 checkpoints_total_limit resume_from_checkpoint
        gradient_accumulation_steps=1 gradient_checkpointing learning_rate=5e-06 scale_lr lr_scheduler=constant
        lr_warmup_steps=500 lr_num_cycles=1 lr_power=1.0 use_8bit_adam dataloader_num_workers=0 adam_beta1=0.9
        adam_beta2=0.999 adam_weight_decay=0.01 adam_epsilon=1e-08 max_grad_norm=1.0 push_to_hub hub_token
        hub_model_id logging_dir=logs allow_tf32 report_to=tensorboard mixed_precision
        enable_xformers_memory_efficient_attention set_grads_to_none dataset_name dataset_config_name train_data_dir
        image_column=image conditioning_image_column=conditioning_image caption_column=text max_train_samples
        proportion_empty_prompts=0 validation_prompt validation_image num_validation_images=4 validation_steps=100
        tracker_project_name=train_controlnet
    """,
    "train_controlnet_sdxl.py": """
        pretrained_vae_model_name_or_path crops_coords_top_left_h=0 crops_coords_top_left_w=0
        enable_npu_flash_attention image_interpolation_mode=lanczos
    """,
    "train_controlnet_sd3.py": """
        num_extra_conditioning_channels=0 upcast_vae weighting_scheme=logit_normal logit_mean=0.0 logit_std=1.0
        mode_scale=1.29 precondition_outputs=1 max_sequence_length=77 dataset_preprocess_batch_size=1000
    """,
    "train_controlnet_flux.py": """
        use_adafactor num_double_layers=4 num_single_layers=4 jsonl_for_train guidance_scale=3.5
        save_weight_dtype=fp32 enable_model_cpu_offload
    """,
    "train_text_to_image.py": """
        input_perturbation=0 validation_prompts center_crop random_flip snr_gamma dream_training
        dream_detail_preservation=1.0 use_ema offload_ema foreach_ema non_ema_revision prediction_type local_rank=-1
        noise_offset=0 validation_epochs=5
    """,
    "train_text_to_image_lora.py": """
        rank=4
    """,
    "textual_inversion.py": """
        save_steps=500 save_as_full_pipeline num_vectors=1 placeholder_token initializer_token
        learnable_property=object repeats=100 no_safe_serialization
    """,
    "train_dreambooth_lora_sdxl.py": """
        instance_data_dir class_data_dir instance_prompt class_prompt do_edm_style_training with_prior_preservation
        prior_loss_weight=1.0 num_class_images=100 output_kohya_format train_text_encoder sample_batch_size=4
        text_encoder_lr=5e-06 optimizer=AdamW prodigy_beta3 prodigy_decouple=True adam_weight_decay_text_encoder=0.001
        prodigy_use_bias_correction=True prodigy_safeguard_warmup=True prior_generation_precision lora_dropout=0.0
        use_dora
    """,
    "train_text_to_image_sdxl.py": """
        timestep_bias_strategy=none timestep_bias_multiplier=1.0 timestep_bias_begin=0 timestep_bias_end=1000
        timestep_bias_portion=0.25
    """,
    "train_text_to_image_lora_sdxl.py": """
        debug_loss
    """,
    "train_dreambooth.py": """
        offset_noise pre_compute_text_embeddings tokenizer_max_length text_encoder_use_attention_mask
        skip_save_text_encoder validation_images class_labels_conditioning
        validation_scheduler=DPMSolverMultistepScheduler
    """,
    "train_dreambooth_lora_sd3.py": """
        lora_blocks cache_latents upcast_before_saving
    """,
    "train_dreambooth_lora_flux_kontext.py": """
        vae_encode_mode=mode cond_image_column use_aspect_ratio_buckets
    """,
    "train_dreambooth_lora_qwen_image.py": """
        pretrained_tokenizer_4_name_or_path pretrained_text_encoder_4_name_or_path bnb_quantization_config_path
        skip_final_inference final_validation_prompt caption_dropout=0.0 offload
    """,
    "train_dreambooth_lora_z_image.py": """
        do_fp8_training fsdp_text_encoder
    """,
    "train_dreambooth_lora_flux2.py": """
        text_encoder_out_layers remote_text_encoder
    """,
    "train_control_flux.py": """
        log_dataset_samples only_target_transformer_blocks
    """,
    "train_control_lora_flux.py": """
        use_lora_bias gaussian_init_lora train_norm_layers
    """,
    "train_instruct_pix2pix.py": """
        original_image_column=input_image edited_image_column=edited_image edit_prompt_column=edit_prompt val_image_url
        conditioning_dropout_prob
    """,
    "train_instruct_pix2pix_sdxl.py": """
        vae_precision=fp32 val_image_url_or_path
    """,
    "train_unconditional.py": """
        model_config_name_or_path overwrite_output_dir eval_batch_size=16 num_epochs=100 save_images_epochs=10
        save_model_epochs=10 ema_inv_gamma=1.0 ema_power=0.75 ema_max_decay=0.9999 hub_private_repo logger=tensorboard
        ddpm_num_steps=1000 ddpm_num_inference_steps=1000 ddpm_beta_schedule=linear preserve_input_precision
    """,
}
