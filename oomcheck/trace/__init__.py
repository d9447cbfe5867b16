"""The trace: what the worker hands to the analysis. Plain data, with no torch."""
