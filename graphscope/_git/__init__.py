"""`diff --git`: running a program as it was at a commit, and naming what has changed since."""
