"""Infers where each site is from a trace of llama.cpp's compute graph, with no table of architectures."""
