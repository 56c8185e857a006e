"""A method is a way of training: what trains, on which loss, and how it is exported."""
