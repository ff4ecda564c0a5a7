"""Measuring a model: loss, perplexity and bits per byte, and ROUGE."""
