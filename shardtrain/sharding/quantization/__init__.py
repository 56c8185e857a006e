"""Quantised frozen weights, and float8 matrix products."""
