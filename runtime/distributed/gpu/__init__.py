"""Collectives and messages between GPU ranks, over NCCL or through the host."""
