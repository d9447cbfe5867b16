"""Common operators and layers, one at a time, with what each allocates on the mock GPU. See README.md."""
