# SDXL, distilled to four steps as a LoRA. Add --prompt_file.
pretrained_model_name_or_path: stabilityai/stable-diffusion-xl-base-1.0
method: lora
algorithm: dmd2
output_dir: sdxl-dmd2

resolution: 1024

student_steps: 4
teacher_guidance_scale: 8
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
