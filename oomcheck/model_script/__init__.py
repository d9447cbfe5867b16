"""The job that a config describes. The same code runs under the tracer and on a real GPU."""
