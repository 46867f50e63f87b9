"""What a front end needs, once the first ranks have booted."""

import asyncio
import logging
from dataclasses import replace
from typing import Any

from launcher.idle_flags import idle_flags
from launcher.job import Job
from launcher.layouts import choose_layouts
from launcher.summary import boot_summary, describe_layout
from launcher.supervisor import Supervisor
from runtime.api.facts import ServerFacts
from runtime.api.link import LeaderLink
from runtime.api.tokenizer import Tokenizer

logger = logging.getLogger(__name__)


async def when_ready(
    job: Job, supervisor: Supervisor, link: LeaderLink
) -> tuple[Tokenizer, ServerFacts]:
    config, checkpoint = job.config, job.checkpoint
    for warning in idle_flags(job):
        logger.warning("%s", warning)
    tokenizer = await asyncio.to_thread(Tokenizer.load, checkpoint.path, config.chat_template)
    await supervisor.booted.wait()
    for line in boot_summary(job.weighted(link.ready.rank_weights), link.ready):
        logger.info("%s", line)
    if link.ready.context_length < job.context_length:
        logger.warning(
            "the KV pool limits the context to %d of the model's %d tokens; raise "
            "--max-total-tokens or --mem-fraction-static for more",
            link.ready.context_length,
            job.context_length,
        )

    def layouts() -> dict[str, dict[str, Any]]:
        weighted = replace(config, rank_weights=link.ready.rank_weights)
        found = choose_layouts(weighted, checkpoint.spec.geometry)
        return {phase: describe_layout(each) for phase, each in found.items()}

    dtype = config.cache_dtype(checkpoint.dtype)
    in_use = {"dtype": dtype, "max_running_requests": config.running_limit}
    return tokenizer, ServerFacts(
        model_name=config.served_model_name or config.model,
        vocabulary=checkpoint.spec.vocabulary,
        max_queued_requests=config.max_queued_requests,
        max_running_requests=config.running_limit,
        config=config.public() | in_use,
        layouts=layouts,
        model_folder=checkpoint.path,
        api_key=config.api_key,
        admin_api_key=config.admin_api_key,
        tool_call_parser=config.tool_call_parser,
        reasoning_parser=config.reasoning_parser,
        sparse_threshold=config.sparse_prefill_threshold if config.sparse_prefill_draft else None,
    )
