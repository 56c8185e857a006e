"""This package holds the commands other than `train` and `gather`, and what only they use."""
