"""The `graphscope` command: one module a command, and running programs under a trace."""
