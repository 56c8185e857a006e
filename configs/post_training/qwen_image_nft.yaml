# A LoRA for Qwen-Image, tuned on PickScore. Add --prompt_file.
pretrained_model_name_or_path: Qwen/Qwen-Image
method: lora
algorithm: nft
output_dir: qwen-image-nft

resolution: 1024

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
