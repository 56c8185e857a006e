# An IP-Adapter for SDXL. Add --train_data_dir.
pretrained_model_name_or_path: stabilityai/stable-diffusion-xl-base-1.0
method: ip_adapter
image_encoder_name_or_path: h94/IP-Adapter/models/image_encoder
# To fine-tune the published one: ip_adapter_model_name_or_path: h94/IP-Adapter/sdxl_models/ip-adapter_sdxl_vit-h.safetensors
output_dir: sdxl-ip-adapter

resolution: 1024
proportion_empty_prompts: 0.1
dataloader_num_workers: 4

train_batch_size: 2
gradient_accumulation_steps: 4
learning_rate: 1e-4
lr_scheduler: constant
max_train_steps: 100000

mixed_precision: bf16
checkpointing_steps: 2000
checkpoints_total_limit: 3
validation_steps: 2000
seed: 0
