"""What frozen encoders make of the data, and where it is stored."""
