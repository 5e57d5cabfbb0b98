"""An OpenAI-compatible server, in which each request chooses its steering."""
