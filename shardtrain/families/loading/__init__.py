"""The files of a base model, in a folder, on the Hub or in a single file."""
