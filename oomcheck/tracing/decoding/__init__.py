"""Generation. A decoding loop is traced for its first and last few tokens, and those between are filled in."""
