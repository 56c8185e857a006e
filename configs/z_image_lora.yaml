# A LoRA for Z-Image. Add --train_data_dir.
# To validate Z-Image-Turbo instead, add --validation_guidance_scale 0 --validation_inference_steps 9.
pretrained_model_name_or_path: Tongyi-MAI/Z-Image
method: lora
output_dir: z-image-lora

resolution: 1024
aspect_ratio_buckets: true
center_crop: true  # Fixed crops let latents be precomputed.
dataloader_num_workers: 4

rank: 16
train_batch_size: 1
gradient_accumulation_steps: 4
learning_rate: 1e-4
lr_scheduler: constant_with_warmup
lr_warmup_steps: 100
max_train_steps: 2000

mixed_precision: bf16
checkpointing_steps: 500
checkpoints_total_limit: 3
validation_steps: 250
seed: 0
