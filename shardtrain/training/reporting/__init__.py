"""Reporting a run's progress, metrics and speed."""
