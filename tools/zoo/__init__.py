"""Hundreds of public architectures, each as a job, with what the mock GPU measures for it. See README.md."""

from tools.zoo.catalogue import jobs

__all__ = ["jobs"]
