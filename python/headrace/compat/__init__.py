"""Stand-ins for other libraries' interfaces. Change the import line, and nothing else."""
