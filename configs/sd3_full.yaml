# Full fine-tuning of Stable Diffusion 3.5 Medium. Add --train_data_dir.
# The model is gated: accept its licence on the Hub, and run `hf auth login`.
pretrained_model_name_or_path: stabilityai/stable-diffusion-3.5-medium
method: full
output_dir: sd3-full

resolution: 1024
aspect_ratio_buckets: true
center_crop: true  # Fixed crops let latents be precomputed.
proportion_empty_prompts: 0.1  # Keeps classifier-free guidance working.
max_sequence_length: 256
dataloader_num_workers: 4

train_batch_size: 1
gradient_accumulation_steps: 4
learning_rate: 5e-6
lr_scheduler: constant_with_warmup
lr_warmup_steps: 500
max_train_steps: 10000

mixed_precision: bf16
checkpointing_steps: 500
checkpoints_total_limit: 3
validation_steps: 500
seed: 0
