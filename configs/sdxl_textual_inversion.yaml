# Textual inversion for SDXL. Add --train_data_dir, --placeholder_token and --initializer_token.
pretrained_model_name_or_path: stabilityai/stable-diffusion-xl-base-1.0
method: textual_inversion
output_dir: sdxl-textual-inversion

resolution: 1024
dataloader_num_workers: 4

num_vectors: 2
train_batch_size: 1
learning_rate: 5e-4
max_train_steps: 3000

mixed_precision: bf16
checkpointing_steps: 500
checkpoints_total_limit: 3
validation_steps: 250
seed: 0
