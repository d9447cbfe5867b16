"""From traces and batch shapes to a verdict: replays, searches and remedies. Nothing here imports torch."""
