"""Finds a checkpoint's files, checks them, and reads slices of its tensors."""
