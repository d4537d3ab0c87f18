"""The tasks of `tasks.py` on the CPU."""
