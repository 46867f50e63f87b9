"""Shows that a piece of code makes do with the memory that it has."""

from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class RefuseNewTensors(TorchDispatchMode):
    """Fails any torch operation that allocates. Storages are told apart by identity, since those
    of meta tensors have no address."""

    def __torch_dispatch__(
        self, operation: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        known = _storages((args, kwargs))
        result = operation(*args, **(kwargs or {}))
        for storage in _storages(result):
            assert any(storage is each for each in known), f"{operation} allocated"
        return result


def _storages(tree: object) -> list[torch.UntypedStorage]:
    return [each.untyped_storage() for each in tree_leaves(tree) if torch.is_tensor(each)]
