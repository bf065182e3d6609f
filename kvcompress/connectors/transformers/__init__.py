"""The connector for Hugging Face Transformers."""
