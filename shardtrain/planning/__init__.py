"""The choice of layout."""
