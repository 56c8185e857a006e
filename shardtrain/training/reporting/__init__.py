"""This package reports a run's progress, metrics and speed."""
