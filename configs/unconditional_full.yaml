# Full fine-tuning of an unconditional DDPM. Add --train_data_dir.
pretrained_model_name_or_path: google/ddpm-cifar10-32
method: full
output_dir: unconditional-full

resolution: 32
random_flip: true
dataloader_num_workers: 4

train_batch_size: 32
learning_rate: 2e-5
lr_scheduler: constant_with_warmup
lr_warmup_steps: 100
max_train_steps: 5000
use_ema: true

checkpointing_steps: 500
checkpoints_total_limit: 3
validation_steps: 500
validation_inference_steps: 100
seed: 0
