"""`launch_server`, whose draft model gives noise, so that sparse prefill keeps random blocks."""

import sys
from typing import NoReturn
from unittest.mock import patch


def _run_node() -> NoReturn:
    # The launcher, which runs this module too, must stay without torch.
    import torch

    from launcher.worker.node import run_node
    from launcher.worker.rank import run_rank
    from runtime.executor.sparse.token_scorer import TokenScorer
    from runtime.protocol.plan import ScoreTokens

    generator = torch.Generator().manual_seed(0)

    def guess(_: TokenScorer, operation: ScoreTokens) -> torch.Tensor | None:
        last = operation.start + len(operation.tokens) == operation.length
        return torch.rand(operation.length, generator=generator) if last else None

    with patch.object(TokenScorer, "run", guess):
        run_node(run_rank)


if __name__ == "__main__":
    if not sys.argv[1:]:
        _run_node()
    from launcher.config.parser import parse_config
    from launcher.serve.server import serve

    serve(parse_config(sys.argv[1:]), "devtools.bench.sparse_server")
