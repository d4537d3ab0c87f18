"""The tasks of `tasks.py` on a GPU."""
