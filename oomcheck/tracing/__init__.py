"""Runs a job on meta tensors in a worker process and returns a Trace."""
