# Full fine-tuning of SDXL. Add --train_data_dir.
pretrained_model_name_or_path: stabilityai/stable-diffusion-xl-base-1.0
method: full
output_dir: sdxl-full

resolution: 1024
aspect_ratio_buckets: true
center_crop: true  # Fixed crops let latents be precomputed.
proportion_empty_prompts: 0.1  # Keeps classifier-free guidance working.
dataloader_num_workers: 4

train_batch_size: 1
gradient_accumulation_steps: 4
learning_rate: 5e-6
lr_scheduler: constant_with_warmup
lr_warmup_steps: 500
max_train_steps: 10000
use_ema: true

mixed_precision: bf16
checkpointing_steps: 500
checkpoints_total_limit: 3
validation_steps: 500
seed: 0
