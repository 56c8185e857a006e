"""FSDP2 for stock models: wrapping, sharded loading and gathering. Knows nothing of the trainer."""
