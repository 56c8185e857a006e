# A LoRA for Wan 2.1 text-to-video 14B, tuned on preferred and rejected pairs. Add --train_data_dir.
pretrained_model_name_or_path: Wan-AI/Wan2.1-T2V-14B-Diffusers
method: lora
algorithm: dpo
output_dir: wan-dpo

resolution: 640  # About the area of the bucket.
bucket_list: "480,832"
num_frames: [81]
flow_shift: 5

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
