"""FSDP2 for stock models: units, prefetching, and whole weights again."""
