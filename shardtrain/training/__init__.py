"""This package holds the training loop and the stages around it."""
