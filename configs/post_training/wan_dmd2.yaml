# Wan 2.1 text-to-video 14B, distilled to four steps as a LoRA. Add --prompt_file.
pretrained_model_name_or_path: Wan-AI/Wan2.1-T2V-14B-Diffusers
method: lora
algorithm: dmd2
output_dir: wan-dmd2

resolution: 640  # About the area of the bucket.
bucket_list: "480,832"
num_frames: [81]
flow_shift: 5

student_steps: 4
teacher_guidance_scale: 5
critic_updates: 5

rank: 64
global_batch_size: 8
learning_rate: 5e-5
max_train_steps: 1000

mixed_precision: bf16
checkpointing_steps: 100
checkpoints_total_limit: 3
validation_steps: 100
seed: 0
