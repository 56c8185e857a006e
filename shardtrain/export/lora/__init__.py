"""LoRA files in every key format, read and written."""
