"""Where Codex compacts: by its own catalogue of models, unless the user set a limit."""

from __future__ import annotations

from collections.abc import Sequence

from backfold.clients import compaction
from backfold.clients.wiring.base import Wiring, merged, number, parsed, read, table, text
from backfold.providers.models import Window
from backfold.providers.plain import Json, items


def read_limit(wiring: Wiring, config: Json, projects: Sequence[Json]) -> None:
    catalogue = _catalogue(wiring, config)
    with_projects = merged(config, *reversed(projects))

    def rule(model: str, headers: compaction.Headers) -> Window:
        slugs = [slug for slug in catalogue if slug and model.rpartition("/")[2].startswith(slug)]
        entry = catalogue[max(slugs, key=len)] if slugs else {}
        # Codex may not trust the project, so the project's settings count only where they are lower.
        windows = (_window(model, headers, entry, layer) for layer in (config, with_projects))
        return min(windows, key=lambda window: window.compacts_at)

    wiring.rule = rule


def _window(model: str, headers: compaction.Headers, entry: Json, config: Json) -> Window:
    context = number(config.get("model_context_window")) or number(entry.get("context_window"))
    context = min(context, number(entry.get("max_context_window")) or context)
    limit = number(config.get("model_auto_compact_token_limit", entry.get("auto_compact_token_limit")))
    return compaction.codex(model, headers, context=int(context), limit=int(limit))


def _catalogue(wiring: Wiring, config: Json) -> dict[str, Json]:
    """Without --bundled it would wait for the network, so what it last fetched is read from its cache."""
    home = wiring.folder("CODEX_HOME", ".codex")
    if own := text(config, "model_catalog_json"):
        sources = [read(home / own)]
    else:
        sources = [wiring.ask("debug", "models", "--bundled").stdout, read(home / "models_cache.json")]
    entries = (table(entry) for source in sources for entry in items(parsed(source).get("models")))
    return {text(entry, "slug"): entry for entry in entries}
