"""Context parallelism, which divides a sample's tokens among ranks."""
