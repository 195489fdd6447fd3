"""Synthetic datasets, so that the demo and the tests need no download."""
