import logging
import threading
from collections.abc import Callable

logger = logging.getLogger(__name__)

Task = Callable[[], None]


class WorkerPool:
    """A thread pool for storage calls that may hang. It runs tasks in order, `count` at a time.

    Unlike a `ThreadPoolExecutor`, it never keeps a process alive. Whoever submits a task bounds how
    many wait, and keeps its deadline.
    """

    def __init__(self, name: str, count: int) -> None:
        self._name, self._count = name, count
        self._lock = threading.Lock()
        self._waiting: dict[Task, None] = {}  # oldest first
        self._running: set[Task] = set()
        self._abandoned: set[Task] = set()  # of those that run
        self._threads = 0

    @property
    def stalled(self) -> bool:
        """Whether an abandoned task has still not returned."""
        return bool(self._abandoned)

    def submit(self, task: Task) -> None:
        with self._lock:
            self._waiting[task] = None
            self._add_thread()

    def abandon(self, task: Task) -> None:
        """Cancel a task. If it has started, another thread takes its place, up to `count` more."""
        with self._lock:
            self._waiting.pop(task, None)
            if task in self._running:
                self._abandoned.add(task)
                self._add_thread()

    @property
    def _allowed(self) -> int:
        return self._count + min(self._count, len(self._abandoned))

    def _add_thread(self) -> None:
        if self._waiting and self._threads < self._allowed:
            threading.Thread(target=self._work, name=self._name, daemon=True).start()
            self._threads += 1

    def _work(self) -> None:
        while True:
            with self._lock:
                if not self._waiting or self._threads > self._allowed:
                    self._threads -= 1
                    return
                task = next(iter(self._waiting))
                del self._waiting[task]
                self._running.add(task)
            try:
                task()
            except Exception:
                logger.exception("a task of the page store's %s failed", self._name)
            with self._lock:
                self._running.remove(task)
                self._abandoned.discard(task)
