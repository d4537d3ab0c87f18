"""The part that each column plays, and what becomes of it."""
