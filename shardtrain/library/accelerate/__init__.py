"""accelerate's `save_state` and `load_state` for a sharded model."""
