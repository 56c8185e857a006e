# A LoRA for Sana. Add --train_data_dir.
pretrained_model_name_or_path: Efficient-Large-Model/Sana_1600M_1024px_BF16_diffusers
method: lora
output_dir: sana-lora

resolution: 1024
aspect_ratio_buckets: true
center_crop: true  # Fixed crops let latents be precomputed.
dataloader_num_workers: 4

rank: 16
train_batch_size: 4
learning_rate: 1e-4
lr_scheduler: constant_with_warmup
lr_warmup_steps: 100
max_train_steps: 2000

mixed_precision: bf16
checkpointing_steps: 500
checkpoints_total_limit: 3
validation_steps: 250
seed: 0
