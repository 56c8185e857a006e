"""This package connects the ranks of a job, and ends them together. It knows nothing of models."""
