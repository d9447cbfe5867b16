"""The mock GPU. See README.md."""
