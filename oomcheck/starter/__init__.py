"""Drafts a first config for a model or a script."""

from oomcheck.starter.draft import draft_config

__all__ = ["draft_config"]
