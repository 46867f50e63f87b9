"""Ranks on several nodes, started by one launcher on each (`--nnodes`)."""
