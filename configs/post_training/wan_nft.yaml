# A LoRA for Wan 2.1 text-to-video 14B, tuned on PickScore. Add --prompt_file.
pretrained_model_name_or_path: Wan-AI/Wan2.1-T2V-14B-Diffusers
method: lora
algorithm: nft
output_dir: wan-nft

resolution: 640  # About the area of the bucket.
bucket_list: "480,832"
num_frames: [81]
flow_shift: 5

reward: [clip]
reward_model: yuvalkirstain/PickScore_v1
samples_per_prompt: 8
sampling_steps: 10

rank: 32
global_batch_size: 8
learning_rate: 3e-4
max_train_steps: 500

mixed_precision: bf16
checkpointing_steps: 100
checkpoints_total_limit: 3
validation_steps: 100
seed: 0
