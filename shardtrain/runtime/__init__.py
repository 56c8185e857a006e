"""Processes, devices and files. Knows nothing of models."""
