"""Weights in and out: safetensors and PyTorch files, and a name table for each foreign layout."""
