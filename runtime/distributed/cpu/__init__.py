"""Collectives and messages between CPU ranks, over shared memory, TCP and gloo."""
