"""This package wraps, loads and gathers stock models with FSDP2. It knows nothing of the trainer."""
