# A ControlNet for Z-Image that fills holes along a conditioning image. Add --train_data_dir.
# Holes are drawn, unless you add --inpaint_mask_dir.
pretrained_model_name_or_path: Tongyi-MAI/Z-Image
method: controlnet
inpaint: true
output_dir: z-image-inpaint-controlnet

resolution: 1024
proportion_empty_prompts: 0.1
dataloader_num_workers: 4

train_batch_size: 1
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
