"""Wrapping, loading and gathering stock models with FSDP2. Nothing here knows of the trainer."""
