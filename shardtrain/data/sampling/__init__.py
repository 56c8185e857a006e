"""Which sample is trained on at each position, and which part of it."""
