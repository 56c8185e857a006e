"""What a run leaves: its folder, its model card and its upload."""
