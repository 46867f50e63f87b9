"""Flipping against both static layouts, over each link."""
