"""Configs with their right answers, and the real run that gives them. See README.md."""
