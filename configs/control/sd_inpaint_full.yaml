# SD 1.5, widened and taught to fill holes. Add --train_data_dir.
# Holes are drawn, unless you add --inpaint_mask_dir.
pretrained_model_name_or_path: stable-diffusion-v1-5/stable-diffusion-v1-5
method: full
inpaint: true
output_dir: sd-inpaint-full

resolution: 512
center_crop: true  # Fixed crops let latents be precomputed.
proportion_empty_prompts: 0.1
conditioning_dropout_prob: 0.25  # The whole picture is then the hole.
dataloader_num_workers: 4

train_batch_size: 4
gradient_accumulation_steps: 4
learning_rate: 1e-5
lr_scheduler: constant_with_warmup
lr_warmup_steps: 500
max_train_steps: 15000

mixed_precision: bf16
checkpointing_steps: 500
checkpoints_total_limit: 3
validation_steps: 500
seed: 0
