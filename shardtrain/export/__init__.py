"""This package writes the files that stock diffusers loads, from a checkpoint or from a live model."""
