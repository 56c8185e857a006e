# Textual inversion for Stable Diffusion 1.5. Add --train_data_dir, --placeholder_token and --initializer_token.
pretrained_model_name_or_path: stable-diffusion-v1-5/stable-diffusion-v1-5
method: textual_inversion
output_dir: sd-textual-inversion

resolution: 512
dataloader_num_workers: 4

num_vectors: 2
train_batch_size: 4
learning_rate: 5e-4
max_train_steps: 3000

mixed_precision: bf16
checkpointing_steps: 500
checkpoints_total_limit: 3
validation_steps: 250
seed: 0
