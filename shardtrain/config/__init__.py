"""Training settings: one typed definition behind the flags, the YAML keys and the reference page."""
