"""`backfold sessions`. What it prints of a conversation comes from `watch/listing.py`."""

from __future__ import annotations

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING

import click

from backfold.cli import shared
from backfold.errors import NoStoreError, SettingError
from backfold.text import one_line, printable

if TYPE_CHECKING:
    from backfold.store.store import Store
    from backfold.watch.reading import Listed

_limit_option = partial(click.option, type=shared.Number(0), metavar="N")


@click.group()
def sessions() -> None:
    """See, export and delete stored conversations.

    \b
        backfold sessions list
        backfold sessions export 3fa1 > originals.json
    """


@sessions.command("list")
@click.option(
    "--limit", type=click.IntRange(1, 10**9), metavar="N", help="List at most this many. Default: all."
)
@click.option("--owner", help="List only this owner's.")
@shared.store_option
@shared.json_option
@shared.lang_option
def list_(limit: int | None, owner: str | None, store: str | None, as_json: bool, lang: str) -> None:
    """List conversations, the most recently used first."""
    from backfold.agents.chat.saved import SavedChats
    from backfold.watch import listing

    with _opened(store) as opened:
        found = listing.summaries(opened, limit or 10**9, lang, owner) if opened else []
    chats = [] if store or owner is not None else list(SavedChats().listing(lang, most=limit))
    if as_json:
        shared.write_json(found)
    elif found:
        click.echo("\n".join(listing.table(found, lang)))
    elif owner is not None:
        click.echo("No conversation of this owner is stored.")
    else:
        click.echo("Only saved chats are stored." if chats else "No conversation is stored.")
    if chats:  # They go to standard error whenever a script may be reading rows from the output.
        title = "Saved chats. To resume one: backfold chat --resume ID"
        click.echo("\n".join([title, *reversed(chats)]), err=as_json or bool(found))


@sessions.command()
@click.argument("id")
@shared.store_option
@shared.json_option
@shared.lang_option
def show(id: str, store: str | None, as_json: bool, lang: str) -> None:
    """Show one conversation's events and memory texts."""
    from backfold.watch import listing

    with _conversation(store, id) as (opened, listed):
        details = listing.details(opened, listed, lang)
    if as_json:
        shared.write_json(details)
    else:
        click.echo("\n".join(listing.lines(details, lang)))


@sessions.command()
@click.argument("id")
@shared.store_option
@shared.json_option
def export(id: str, store: str | None, as_json: bool) -> None:
    """Print the stored original messages, unchanged, as a JSON list."""
    from backfold.store.originals import exported

    with _conversation(store, id) as (opened, listed):
        originals = exported(opened, listed.id)
    if not originals:
        click.echo("Nothing of it was folded or cleared, so no message is stored.", err=True)
    else:
        count = len(originals)
        click.echo(
            f"Messages: {count:,}. Those after the last folded or cleared one are not stored.", err=True
        )
    shared.write_json([original.message for original in originals])


@sessions.command()
@click.argument("id", required=False)
@click.option("--owner", help="Whose conversation it is. With no ID, all of this owner's are deleted.")
@shared.store_option
@shared.json_option
def delete(id: str | None, owner: str | None, store: str | None, as_json: bool) -> None:
    """Delete one conversation and its originals, or all of one owner's."""
    from backfold.store import retention
    from backfold.watch import reading

    if not (id or owner) or "" in (id, owner):
        raise click.UsageError("say what to delete: an ID, an --owner, or both")
    with _opened(store) as opened:
        deleted = retention.delete_of(id or "", owner or "", opened) if opened else []
        # The id may be one that `list` shows, rather than one that an application gave.
        if opened and id and not owner:
            listed = reading.conversation(opened, id) if deleted else _named(opened, id)
            if listed:
                _confirm(id, listed)
                retention.delete(opened, [listed.id])
                deleted.append(listed.id)
    if id and not deleted:
        raise _unknown(id, store)
    _tell_deleted(deleted, as_json)


@sessions.command()
@_limit_option(
    "--keep-days",
    envvar="BACKFOLD_KEEP_DAYS",
    help="Days that an unused conversation is kept. Default: the store's, or 30.",
)
@_limit_option(
    "--keep-mb", envvar="BACKFOLD_KEEP_MB", help="The store's size limit. Default: the store's, or 1024."
)
@shared.store_option
@shared.json_option
def prune(store: str | None, as_json: bool, **limits: float | None) -> None:
    """Delete old conversations. Those unused for --keep-days go, and the oldest beyond --keep-mb."""
    from backfold.store import retention

    with _opened(store) as opened:
        kept = retention.Retention(**limits)
        deleted = retention.prune(opened, kept, time.time()) if opened else []
    _tell_deleted(deleted, as_json)


@contextmanager
def _opened(url: str | None) -> Iterator[Store | None]:
    """Gives None if the default store has not been made yet."""
    from backfold.store.database import database_at, default_url
    from backfold.store.records import DAMAGE
    from backfold.store.store import Store

    with shared.blaming(None):
        try:
            store = Store(database_at(url or default_url()), create=False)
        except NoStoreError:
            if url:
                raise
            yield None
            return
        try:
            with store:
                yield store
        except SettingError:
            raise
        except DAMAGE:
            raise SettingError(
                "a stored record is damaged. The store was left as it is: "
                "backfold sessions delete ID removes that conversation"
            ) from None


@contextmanager
def _conversation(url: str | None, id: str) -> Iterator[tuple[Store, Listed]]:
    with _opened(url) as store:
        listed = store and _named(store, id)
        if not (store and listed):
            raise _unknown(id, url)
        yield store, listed


def _named(store: Store, id: str) -> Listed | None:
    """The conversation with this id, or the only one whose id starts with it."""
    from backfold.watch import reading

    found = reading.named(store, id) if id else []
    if len(found) > 1:
        raise click.ClickException(
            f"several ids start with {one_line(id)!r}, such as {printable(found[0].id)}: give more of it"
        )
    return found[0] if found else None


def _confirm(id: str, listed: Listed) -> None:
    """A script that deletes "user1" twice must not delete "user12", so a short id needs a person's yes."""
    if listed.id == id:
        return
    whole = printable(listed.id)
    if not sys.stdin.isatty():
        raise click.ClickException(
            f"{one_line(id)!r} is only the start of an id. Without a terminal, give all of it: {whole}"
        )
    click.confirm(f"Delete {whole} ({one_line(listed.about.title) or '-'})?", abort=True, err=True)


def _unknown(id: str, url: str | None) -> click.ClickException:
    from backfold.agents.chat.saved import SavedChats
    from backfold.store.database import database_at, default_url

    chats = SavedChats()
    if id in dict(chats.ids()):
        return click.ClickException(
            f"{id} is a saved chat. Its transcript is the file {chats.path(id)}, and for its folds and "
            f"originals add --store sqlite:///{chats.store}"
        )
    place = printable(database_at(url or default_url()).name)
    return click.ClickException(
        f"no conversation has the id {one_line(id)!r} in {place}. See backfold sessions list, or pass --store"
    )


def _tell_deleted(ids: list[str], as_json: bool) -> None:
    if as_json:
        shared.write_json({"deleted": ids})
    else:
        click.echo(f"Conversations deleted: {len(ids)}.")
