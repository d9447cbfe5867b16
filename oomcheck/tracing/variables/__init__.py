"""The one way to move a running loop on: its real variables are found by their paths, measured and written."""
