"""Models on the meta device, and the weights that fill them."""
