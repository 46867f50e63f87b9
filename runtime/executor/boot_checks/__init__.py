"""Checks at boot that the tuned kernels agree with the reference on this machine."""
