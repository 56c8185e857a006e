"""A user's files as batches, in an order that does not depend on the hardware."""
