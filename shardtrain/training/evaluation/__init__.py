"""This package makes validation samples, and measures the loss on held-out data."""
