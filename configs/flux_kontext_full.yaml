# Full fine-tuning of Flux.1 Kontext dev. Add --train_data_dir.
# References come from a reference_image column, or a reference_images/ folder.
# The model is gated: accept its licence on the Hub, and run `hf auth login`.
pretrained_model_name_or_path: black-forest-labs/FLUX.1-Kontext-dev
method: full
output_dir: flux-kontext-full

resolution: 1024
aspect_ratio_buckets: true
center_crop: true  # Fixed crops let latents be precomputed.
max_sequence_length: 512
dataloader_num_workers: 4

flow_shift: 3.16  # What the scheduler's dynamic shift comes to at 1024 px.
train_batch_size: 1
gradient_accumulation_steps: 4
learning_rate: 1e-5
guidance_scale: 1  # For training. Validation has its own.
lr_scheduler: constant_with_warmup
lr_warmup_steps: 500
max_train_steps: 10000

mixed_precision: bf16
checkpointing_steps: 500
checkpoints_total_limit: 3
validation_steps: 500
seed: 0
