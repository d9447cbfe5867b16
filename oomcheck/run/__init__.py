"""Runs a user's own training script under the tracer. docs/scripts.md says what is traced, and what is skipped."""
