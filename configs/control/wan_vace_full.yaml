# Wan 2.1 VACE, fine-tuned. Add --train_data_dir, with a control video for each clip.
# It needs the `video` extra. Add --inpaint for holes, or --reference_data_dir for references.
pretrained_model_name_or_path: Wan-AI/Wan2.1-VACE-1.3B-diffusers
method: full
output_dir: wan-vace-full

resolution: 640
bucket_list: "480,832;832,480"
num_frames: [33, 49, 81]  # Each video is trained at the longest that it fills.
fps: 16
center_crop: true  # Fixed crops let latents be precomputed.
dataloader_num_workers: 4

train_batch_size: 1
learning_rate: 1e-5
lr_scheduler: constant_with_warmup
lr_warmup_steps: 100
max_train_steps: 5000

mixed_precision: bf16
checkpointing_steps: 500
checkpoints_total_limit: 3
validation_steps: 500
seed: 0
