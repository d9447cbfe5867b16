"""The process that runs the user's code, the client that starts it, and the cache of its traces. No torch."""
