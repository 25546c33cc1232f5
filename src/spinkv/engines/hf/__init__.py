"""The adapter for Hugging Face Transformers."""
