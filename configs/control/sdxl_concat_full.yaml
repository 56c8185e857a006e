# InstructPix2Pix from SDXL.
# Add --train_data_dir: the image is the edited one, and the conditioning image its source.
pretrained_model_name_or_path: stabilityai/stable-diffusion-xl-base-1.0
method: full
concat_conditioning: true
output_dir: sdxl-concat-full

resolution: 768
center_crop: true  # Fixed crops let latents be precomputed.
conditioning_dropout_prob: 0.05  # The pipeline guides against the caption and against the source.
dataloader_num_workers: 4

train_batch_size: 1
gradient_accumulation_steps: 4
learning_rate: 5e-5
lr_scheduler: constant_with_warmup
lr_warmup_steps: 100
max_train_steps: 15000

mixed_precision: bf16
checkpointing_steps: 500
checkpoints_total_limit: 3
validation_steps: 500
seed: 0
