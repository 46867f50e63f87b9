"""Compiles grammars and computes their masks, in processes that no step waits for."""
