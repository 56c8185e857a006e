"""The training loop and the stages around it."""
