# A LoRA for Wan 2.1 image-to-video. Add --train_data_dir.
# It needs the `video` extra.
# For Wan-AI/Wan2.2-I2V-A14B-Diffusers, set flow_shift: 5, and train once with expert: high and once with
# expert: low, each into its own output_dir.
# For Wan-AI/Wan2.2-TI2V-5B-Diffusers, set image_to_video: true, resolution: 960, bucket_list: "704,1280;1280,704",
# num_frames: [49, 81, 121], fps: 24 and flow_shift: 5.
pretrained_model_name_or_path: Wan-AI/Wan2.1-I2V-14B-480P-Diffusers
method: lora
output_dir: wan-i2v-lora

resolution: 640  # About the area of the buckets.
bucket_list: "480,832;832,480"
num_frames: [33, 49, 81]  # Each video is trained at the longest that it fills.
fps: 16
center_crop: true  # Fixed crops let latents be precomputed.
dataloader_num_workers: 4

rank: 32
flow_shift: 3  # The scheduler's own. Use 5 at 720p.
train_batch_size: 1
learning_rate: 1e-4
lr_scheduler: constant_with_warmup
lr_warmup_steps: 100
max_train_steps: 2000

mixed_precision: bf16
checkpointing_steps: 500
checkpoints_total_limit: 3
validation_steps: 500
seed: 0
