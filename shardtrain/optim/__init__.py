"""This package holds the optimizers, their learning-rate schedules and the EMA."""
