"""The functions that users' own training loops call: sharding, its guards, and saving."""
