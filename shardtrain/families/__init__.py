"""A family is a kind of model: its components, encoders, objective, forward call and sampling."""
