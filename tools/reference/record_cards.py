"""Runs a script that uses several cards on the mock GPU, and prints the peaks of each, the fullest first.

Usage: MOCKCUDA_DEVICES=2 tools/mockcuda/run python tools/reference/record_cards.py SCRIPT
"""

import json
import runpy
import sys

import torch

if __name__ == "__main__":
    runpy.run_path(sys.argv[1], run_name="__main__")
    cards = range(torch.cuda.device_count())
    for card in sorted(cards, key=torch.cuda.max_memory_allocated, reverse=True):
        allocated, reserved = torch.cuda.max_memory_allocated(card), torch.cuda.max_memory_reserved(card)
        print(json.dumps({"peak_allocated_bytes": allocated, "peak_reserved_bytes": reserved, "card": card}))
