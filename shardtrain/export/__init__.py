"""The files that stock diffusers loads, written from a checkpoint or from a live model."""
