# A LoRA for Qwen-Image, tuned on preferred and rejected pairs. Add --train_data_dir.
pretrained_model_name_or_path: Qwen/Qwen-Image
method: lora
algorithm: dpo
output_dir: qwen-image-dpo

resolution: 1024
dynamic_shift: true

beta_dpo: 100
random_flip: false

rank: 16
global_batch_size: 8
learning_rate: 5e-5
max_train_steps: 2000

mixed_precision: bf16
checkpointing_steps: 100
checkpoints_total_limit: 3
validation_steps: 100
seed: 0
