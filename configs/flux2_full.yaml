# Full fine-tuning of Flux.2 dev. Add --train_data_dir.
# The model is gated: accept its licence on the Hub, and run `hf auth login`. It needs the `vision` extra.
pretrained_model_name_or_path: black-forest-labs/FLUX.2-dev
method: full
output_dir: flux2-full

resolution: 1024
aspect_ratio_buckets: true
center_crop: true  # Fixed crops let latents be precomputed.
dataloader_num_workers: 4

dynamic_shift: true
guidance_scale: 1  # For training. Validation has its own.
train_batch_size: 1
gradient_accumulation_steps: 4
learning_rate: 1e-5
lr_scheduler: constant_with_warmup
lr_warmup_steps: 500
max_train_steps: 10000

mixed_precision: bf16
checkpointing_steps: 500
checkpoints_total_limit: 3
validation_steps: 500
seed: 0
