"""The leader's part of the page store: what is read from it, and what is written."""
