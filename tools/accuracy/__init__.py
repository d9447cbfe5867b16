"""Measures oomcheck's accuracy, and that of other tools, and writes the tables of docs/accuracy.md."""
