"""One reader for each family of length files. Each turns a `Source` into chunks of cells."""
