"""Weights from and to files and other libraries."""
