"""Every ctypes call: llama.cpp's model, contexts and tokenizer, and the weights in a GGUF file."""
