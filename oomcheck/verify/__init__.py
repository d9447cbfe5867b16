"""`oomcheck verify`: a real run on the local GPU, beside the prediction."""
