"""The folder that a sandbox puts on `PYTHONPATH`. It must hold no other module."""
