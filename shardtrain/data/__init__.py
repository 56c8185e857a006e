"""This package turns a user's files into batches, in an order that does not depend on the hardware."""
