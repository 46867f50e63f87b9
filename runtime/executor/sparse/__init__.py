"""A rank's part of sparse prefill: the small model that scores a prompt's tokens."""
