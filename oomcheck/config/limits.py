"""Limits on a config. Each is far above real use, and exists to refuse a mistake quickly."""

MAX_FILE_BYTES = 256 * 1024
MAX_DEPTH = 32
MAX_VALUES = 50_000
"""In one file, with every alias expanded."""
MAX_BASES = 32
"""Files read through `_BASE_` for one config."""
MAX_DIMS = 16
MAX_RANK = 16
MAX_LENGTH = 2**31 - 1
MAX_BATCH_SIZE = 2**24
MAX_EPOCHS = 100_000
MAX_WORLD_SIZE = 2**20
MAX_ROWS = 50_000_000
MAX_EXPRESSION_CHARACTERS = 200
