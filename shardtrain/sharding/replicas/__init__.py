"""Work among replicas, which are the ranks that hold the same weights."""
