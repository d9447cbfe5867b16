"""One reader for each family of length files. Each turns a `LengthFile` into chunks of cells."""
