"""Really runs the job that a config describes.

It shares no code with oomcheck, or a mistake in the loop would hide in both.
"""
