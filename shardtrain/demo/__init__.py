"""A miniature model and data set, to see the product work with no download."""
