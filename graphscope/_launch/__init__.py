"""Running an unedited program, and keeping a run of `fix` or `diff` away from the user's files.

Only `seeds` imports torch, because the rest is needed before a program starts.
"""
