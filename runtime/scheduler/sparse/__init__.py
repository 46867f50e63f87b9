"""The leader's part of sparse prefill: which blocks of a prompt are run."""
