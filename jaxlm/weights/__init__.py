"""Weights in and out: safetensors and PyTorch files, and one name table for each foreign layout."""
