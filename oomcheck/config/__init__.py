"""YAML to typed settings."""

from oomcheck.config.loader import Config, load_config, parse_assignment
from oomcheck.config.schema import json_schema

__all__ = ["Config", "json_schema", "load_config", "parse_assignment"]
