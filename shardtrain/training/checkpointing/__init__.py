"""This package decides when a run saves, and how it resumes."""
