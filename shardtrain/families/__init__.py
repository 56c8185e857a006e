"""Families, or kinds of model: their components, encoders, objective, forward call and sampling."""
