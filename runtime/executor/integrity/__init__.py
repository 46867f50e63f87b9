"""Checks that each step reads the bytes that its plan names."""
