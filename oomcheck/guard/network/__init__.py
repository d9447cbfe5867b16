"""What a guarded script can reach in place of the network."""
