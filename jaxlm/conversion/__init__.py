"""Turns a pretrained transformer into a hybrid."""
