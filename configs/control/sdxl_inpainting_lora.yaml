# A LoRA for SDXL's inpainting model. Add --train_data_dir.
# Holes are drawn, unless you add --inpaint_mask_dir.
pretrained_model_name_or_path: diffusers/stable-diffusion-xl-1.0-inpainting-0.1
method: lora
output_dir: sdxl-inpainting-lora

resolution: 1024
center_crop: true  # Fixed crops let latents be precomputed.
proportion_empty_prompts: 0.1
dataloader_num_workers: 4

rank: 16
train_batch_size: 1
learning_rate: 1e-4
lr_scheduler: constant_with_warmup
lr_warmup_steps: 100
max_train_steps: 2000

mixed_precision: bf16
checkpointing_steps: 500
checkpoints_total_limit: 3
validation_steps: 500
seed: 0
