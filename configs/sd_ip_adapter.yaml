# An IP-Adapter for Stable Diffusion 1.5. Add --train_data_dir.
pretrained_model_name_or_path: stable-diffusion-v1-5/stable-diffusion-v1-5
method: ip_adapter
image_encoder_name_or_path: h94/IP-Adapter/models/image_encoder
# To fine-tune the published one: ip_adapter_model_name_or_path: h94/IP-Adapter/models/ip-adapter_sd15.safetensors
output_dir: sd-ip-adapter

resolution: 512
proportion_empty_prompts: 0.1
dataloader_num_workers: 4

train_batch_size: 8
learning_rate: 1e-4
lr_scheduler: constant
max_train_steps: 100000

mixed_precision: bf16
checkpointing_steps: 2000
checkpoints_total_limit: 3
validation_steps: 2000
seed: 0
