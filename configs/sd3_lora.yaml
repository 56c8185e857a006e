# A LoRA for Stable Diffusion 3.5 Medium. Add --train_data_dir.
# The model is gated: accept its licence on the Hub, and run `hf auth login`.
pretrained_model_name_or_path: stabilityai/stable-diffusion-3.5-medium
method: lora
output_dir: sd3-lora

resolution: 1024
aspect_ratio_buckets: true
center_crop: true  # Fixed crops let latents be precomputed.
max_sequence_length: 256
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
validation_steps: 250
seed: 0
