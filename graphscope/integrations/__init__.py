"""Thin ways in: IPython, pytest, Lightning and transformers."""
