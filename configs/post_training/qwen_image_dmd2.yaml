# Qwen-Image, distilled to four steps as a LoRA. Add --prompt_file.
pretrained_model_name_or_path: Qwen/Qwen-Image
method: lora
algorithm: dmd2
output_dir: qwen-image-dmd2

resolution: 1024
dynamic_shift: true

student_steps: 4
teacher_guidance_scale: 4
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
