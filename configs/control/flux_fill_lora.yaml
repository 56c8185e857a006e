# A LoRA for Flux.1 Fill. Add --train_data_dir.
# Holes are drawn, unless you add --inpaint_mask_dir.
# The model is gated: accept its licence on the Hub, and run `hf auth login`.
pretrained_model_name_or_path: black-forest-labs/FLUX.1-Fill-dev
method: lora
output_dir: flux-fill-lora

resolution: 1024
center_crop: true  # Fixed crops let latents be precomputed.
dataloader_num_workers: 4

rank: 16
flow_shift: 3.16  # What the scheduler's dynamic shift comes to at 1024 px.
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
