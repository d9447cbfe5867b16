"""Python loops over time in training, as in a Tacotron's decoder: a few rounds are traced, and stand for any number."""
