"""This package defines the checkpoint format, and saves and reads it. Reading does not import torch."""
