# A Union ControlNet for Flux.1 dev. Add --train_data_dir.
# Its metadata has the columns conditioning_image and control_mode. docs/control.md shows how to do without.
# The model is gated: accept its licence on the Hub, and run `hf auth login`.
pretrained_model_name_or_path: black-forest-labs/FLUX.1-dev
method: controlnet
control_modes: [depth, pose, edges]
output_dir: flux-union-controlnet

resolution: 1024
proportion_empty_prompts: 0.1
dataloader_num_workers: 4

flow_shift: 3.16  # What the scheduler's dynamic shift comes to at 1024 px.
train_batch_size: 1
gradient_accumulation_steps: 4
learning_rate: 1e-5
lr_scheduler: constant_with_warmup
lr_warmup_steps: 500
max_train_steps: 15000

mixed_precision: bf16
checkpointing_steps: 500
checkpoints_total_limit: 3
validation_steps: 500
seed: 0
