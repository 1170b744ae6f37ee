"""The public functions that compute, with a file for each family."""
