"""What the LLM is taught about a GPU: packs of small, tested examples."""
