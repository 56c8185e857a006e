"""Starting the ranks of a job, and having them find each other."""
