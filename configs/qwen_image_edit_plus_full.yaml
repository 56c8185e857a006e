# Full fine-tuning of Qwen-Image-Edit-2511. Add --train_data_dir.
# References come from a reference_image column, or a reference_images/ folder.
# A sample may have several. The same settings suit Qwen/Qwen-Image-Edit-2509.
# It needs the `vision` extra.
pretrained_model_name_or_path: Qwen/Qwen-Image-Edit-2511
method: full
output_dir: qwen-image-edit-plus-full

resolution: 1024
aspect_ratio_buckets: true
center_crop: true  # Fixed crops let latents be precomputed.
proportion_empty_prompts: 0.1  # Keeps classifier-free guidance working.
dataloader_num_workers: 4

dynamic_shift: true
train_batch_size: 1
gradient_accumulation_steps: 4
learning_rate: 1e-5
lr_scheduler: constant_with_warmup
lr_warmup_steps: 500
max_train_steps: 10000

mixed_precision: bf16
checkpointing_steps: 500
checkpoints_total_limit: 3
validation_steps: 500
seed: 0
