"""Small models written to get a false `fits`, with their peaks on the mock GPU. README.md says how to run them."""
