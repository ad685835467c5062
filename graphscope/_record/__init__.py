"""Hooks in, facts out: intercept, observe, keep state, detect."""
