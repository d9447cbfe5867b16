"""Generated training scripts, whose checks with and without shortcuts are held against one another."""
