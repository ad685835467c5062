"""Keeping a trial run away from the user's files. Nothing here imports torch."""
