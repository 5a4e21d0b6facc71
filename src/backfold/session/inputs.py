"""What a front gives a driver: its services once, and for each turn the request and the options."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from msgspec import Struct

from backfold.core.events import Event
from backfold.core.policy import Policy
from backfold.providers.models import Window
from backfold.session.jobs import JobQueue, JobThread
from backfold.store.journal import Origin
from backfold.summarizers.request import Summarizer
from backfold.transcript.request import Request
from backfold.waiting import Clock

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

    from backfold.store.client import StoreClient
    from backfold.store.store import Head


class Services(Struct, frozen=True):
    """What the drivers of one front share."""

    store_client: StoreClient | None = None
    clock: Clock = Clock()
    on_event: Callable[[Event], object] | None = None
    # Is given each summary's seconds, and whether it was written.
    on_summary: Callable[[float, bool], None] | None = None
    queue: JobQueue | None = None
    job_thread: Callable[..., JobThread] = JobThread
    # If set, a turn with no event does not wait for its save. The front waits on `saved` later.
    saves_behind: bool = False
    background: bool = True  # if not, a job runs only while a turn waits for it


class Options(Struct, frozen=True):
    """How to take one turn."""

    policy: Policy
    window: Window | None
    summarizer: Summarizer | None  # None is the digest
    manual: bool = False
    focus: str | None = None
    loop: AbstractEventLoop | None = None  # on which an async summarizer runs
    patience: float | None = None  # seconds, in place of the policy's timeout for the whole wait
    own_model: bool = False  # the summarizer is the request's own model, and can be sent its view
    origin: Origin = Origin()


class Arrival(Struct, frozen=True):
    """A request, with what a pool found out about it."""

    request: Request
    number: int = 0  # tells it from a repeat of the same request
    head: Head | None = None
    trims: bool = False  # it lacks some of the conversation's stored messages
    needs_reply: bool = False  # the reply to it will show whether the next request keeps its label
    heavy: bool = False  # so large that work on it is kept off the caller's thread


def is_heavy(size: int, messages: int, changed: int = 0) -> bool:
    """Whether work on a request of `size` bytes would hold up the others on an event loop."""
    return size > 2 << 20 or messages > 4_000 or changed > 50
