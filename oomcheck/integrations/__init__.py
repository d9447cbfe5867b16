"""What each library needs to run under the tracer, in a file or folder of its own. `install.py` lists them."""
