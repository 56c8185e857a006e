# A LoRA for Qwen-Image-Edit-2511. Add --train_data_dir.
# References come from a reference_image column, or a reference_images/ folder.
# A sample may have several. The same settings suit Qwen/Qwen-Image-Edit-2509.
# It needs the `vision` extra.
pretrained_model_name_or_path: Qwen/Qwen-Image-Edit-2511
method: lora
output_dir: qwen-image-edit-plus-lora

resolution: 1024
aspect_ratio_buckets: true
center_crop: true  # Fixed crops let latents be precomputed.
dataloader_num_workers: 4

rank: 32
dynamic_shift: true
train_batch_size: 1
learning_rate: 1e-4
lr_scheduler: constant_with_warmup
lr_warmup_steps: 100
max_train_steps: 2000

mixed_precision: bf16
checkpointing_steps: 500
checkpoints_total_limit: 3
validation_steps: 250
seed: 0
