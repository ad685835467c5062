"""Comparing two runs by the values that they recorded. Nothing here needs torch."""
