# A LoRA for Flux.2 klein. Add --train_data_dir.
pretrained_model_name_or_path: black-forest-labs/FLUX.2-klein-base-4B
method: lora
output_dir: flux2-klein-lora

resolution: 1024
aspect_ratio_buckets: true
center_crop: true  # Fixed crops let latents be precomputed.
dataloader_num_workers: 4

rank: 16
dynamic_shift: true
train_batch_size: 1
gradient_accumulation_steps: 4
learning_rate: 1e-4
lr_scheduler: constant_with_warmup
lr_warmup_steps: 100
max_train_steps: 2000

mixed_precision: bf16
checkpointing_steps: 500
checkpoints_total_limit: 3
validation_steps: 250
seed: 0
