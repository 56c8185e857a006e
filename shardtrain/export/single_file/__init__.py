"""Whole models as the one file that ComfyUI loads."""
