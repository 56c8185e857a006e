# A ControlNet for Sana. Add --train_data_dir.
pretrained_model_name_or_path: Efficient-Large-Model/Sana_1600M_1024px_BF16_diffusers
method: controlnet
output_dir: sana-controlnet

resolution: 1024
proportion_empty_prompts: 0.1  # Makes the ControlNet rely on its conditioning.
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
