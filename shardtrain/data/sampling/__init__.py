"""The choice of the sample at each position, and of its crop."""
