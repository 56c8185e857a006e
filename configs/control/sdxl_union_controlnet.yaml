# A Union ControlNet for SDXL. Add --train_data_dir.
# Its metadata has the columns conditioning_image and control_mode. docs/control.md shows how to do without.
pretrained_model_name_or_path: stabilityai/stable-diffusion-xl-base-1.0
method: controlnet
control_modes: [depth, pose, edges]
output_dir: sdxl-union-controlnet

resolution: 1024
proportion_empty_prompts: 0.2  # Makes the ControlNet rely on its conditioning.
dataloader_num_workers: 4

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
