# A LoRA for SDXL, tuned on preferred and rejected pairs. Add --train_data_dir.
pretrained_model_name_or_path: stabilityai/stable-diffusion-xl-base-1.0
method: lora
algorithm: dpo
output_dir: sdxl-dpo

resolution: 1024

beta_dpo: 5000  # Halved for SDXL, as in diffusers' script.

rank: 16
global_batch_size: 32
learning_rate: 1e-5
max_train_steps: 2000

mixed_precision: bf16
checkpointing_steps: 100
checkpoints_total_limit: 3
validation_steps: 100
seed: 0
