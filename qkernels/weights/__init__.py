"""Packed weights, and quantizing floats into them. Nothing here knows a file format."""
