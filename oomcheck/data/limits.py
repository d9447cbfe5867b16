"""Limits on length files and runs. Each is far above real use, and exists to refuse a mistake quickly."""

MAX_LINE_CHARACTERS = 2**25
MAX_DOCUMENT_CHARACTERS = 2**29
"""Of a JSON file that is one document, and so is held in memory whole."""
MAX_FILE_BYTES = 2**36
"""After decompression."""
MAX_EXPANSION = 400
"""How many times its own size a compressed file may expand to, once it is past `FREE_EXPANSION_BYTES`."""
FREE_EXPANSION_BYTES = 2**24
MAX_RUN_SAMPLES = 30_000_000
MAX_RUN_BATCHES = 2_000_000
"""Once a run holds this many samples or batches, no further epoch is formed."""
