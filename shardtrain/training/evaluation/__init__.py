"""Validation samples, and the loss on held-out data."""
