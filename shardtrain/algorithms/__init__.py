"""Ways of learning: which passes an update runs, and what each minimises."""
