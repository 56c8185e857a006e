"""These stages come before the first update."""
