"""One class for each kind of block that a layer may have. `block.py` says what each must provide.

The front process and the planner use these classes too, and must not import torch. So a method
that only a rank calls imports what it needs itself.
"""
