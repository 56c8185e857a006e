"""The stages before the first update."""
