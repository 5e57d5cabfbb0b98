"""Resolves, downloads, converts, quantises and caches models."""
