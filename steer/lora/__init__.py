"""LoRA adapters: low-rank changes to weights, and llama.cpp's file for them."""
