# A ControlNet for Stable Diffusion 1.5. Add --train_data_dir.
pretrained_model_name_or_path: stable-diffusion-v1-5/stable-diffusion-v1-5
method: controlnet
output_dir: sd-controlnet

resolution: 512
proportion_empty_prompts: 0.2  # Makes the ControlNet rely on its conditioning.
dataloader_num_workers: 4

train_batch_size: 4
learning_rate: 1e-5
lr_scheduler: constant_with_warmup
lr_warmup_steps: 500
max_train_steps: 15000

mixed_precision: bf16
checkpointing_steps: 500
checkpoints_total_limit: 3
validation_steps: 500
seed: 0
