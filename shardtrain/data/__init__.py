"""From a user's files to batches, in an order that does not depend on the hardware."""
