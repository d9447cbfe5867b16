"""The dispatch mode, which runs a memory rule in place of each operator's kernel."""
