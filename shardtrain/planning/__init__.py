"""This package predicts what each layout costs, and chooses one."""
