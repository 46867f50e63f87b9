"""Ranks as the children of Ray actors (`--ray-address`)."""
