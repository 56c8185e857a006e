"""Ways of training: which weights change, and how they are exported."""
