"""Calls that a trace covers, and that therefore do no tensor work."""
