from dataclasses import dataclass

from runtime.scheduler.cache_manager import CacheManager
from runtime.scheduler.plan_builder import Outbox
from runtime.scheduler.reporter import Reporter
from runtime.scheduler.request_table import RequestTable
from runtime.scheduler.settings import SchedulerSettings


@dataclass
class LeaderComponent:
    """Base class of the leader's components, with the state that they all work on."""

    settings: SchedulerSettings
    requests: RequestTable
    cache_manager: CacheManager
    reporter: Reporter
    outbox: Outbox
