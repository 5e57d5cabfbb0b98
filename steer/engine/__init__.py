"""The one forward path: requests are scheduled into batches over a shared KV cache."""
