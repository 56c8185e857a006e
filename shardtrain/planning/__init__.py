"""Predicting what each layout costs, and choosing one."""
