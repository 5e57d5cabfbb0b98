"""Measures what steering does to a data set, over scales and layers."""
