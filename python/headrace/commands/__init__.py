"""The Python halves of the native program's commands. Nothing here is public."""
