"""Connecting the ranks of a job, and ending them together. Nothing here knows of models."""
