"""The optimizers, their learning-rate schedules and the EMA."""
