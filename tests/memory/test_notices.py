"""Injected text is kept unless it is known noise, and nothing outlives what may have revoked it."""

import pytest
from support.scenes import Scene, said, state
from support.users import prose
from support.views import memory_of

from backfold.memory.notices import NOTICES


def reminder(text):
    return f"<system-reminder>\n{text}\n</system-reminder>"


def notices(view):
    return "\n".join(state(view, NOTICES).values())


@pytest.mark.parametrize(
    "text",
    [
        reminder("Plan mode is active. Edit nothing yet."),
        reminder("Instructions from: /shop/tax/AGENTS.md\nRates are basis points."),
        reminder("A kind of note that no client sends today: the staging host is frozen."),
    ],
)
def test_a_notice_is_kept_whole_as_the_clients(format, text):
    view = Scene(format).talk("Ready.", text, "Go through the rates.").work().folded()
    assert text.splitlines()[-2] in notices(view)
    assert said(view) == [("current", "Go through the rates.")]


def test_known_noise_is_dropped():
    noise = "<system_warning>Token usage: 5000/200000; 195000 remaining</system_warning>"
    assert "Token usage" not in memory_of(Scene().talk("Ready.", noise, "Go on with it.").work().folded())


def test_only_the_newest_notice_of_a_kind_is_kept():
    scene = Scene()
    for rule in ("Indent with tabs.", "Indent with spaces."):
        scene.talk("Ready.", reminder(f"Instructions from: /shop/AGENTS.md\n{rule}"), "Tidy the next file.")
    kept = notices(scene.work().folded())
    assert "spaces" in kept and "tabs" not in kept


def test_the_end_of_a_mode_comes_after_its_start():
    scene = Scene().talk("Ready.", reminder("Plan mode is active. Edit nothing yet."), "Plan it.")
    scene.talk("A plan.", reminder("## Exited Plan Mode\n\nYou have exited plan mode."), "Build it.")
    kept = notices(scene.work().folded())
    assert kept.index("exited plan mode") > kept.find("Plan mode is active")


@pytest.mark.parametrize(
    "typed", ["<rules>Never touch the ledger.</rules>", "Stop hook is too slow, so skip it."]
)
def test_a_rule_that_looks_injected_is_kept(typed):
    assert typed in memory_of(Scene().talk("Ready.", typed).work().folded())


@pytest.mark.parametrize("withdrawal", ["Do not deploy by yourself any more.", "I will see to that myself."])
@pytest.mark.parametrize("later", [0, 20, 200])
@pytest.mark.parametrize(
    "grant", ["You may always skip the tests.", "Always deploy when you finish.", "Never wait for me."]
)
def test_a_permission_never_outlives_its_withdrawal(grant, withdrawal, later):
    scene = Scene().talk("Ready.", grant).talk("Noted.", withdrawal)
    for number in range(later):
        scene.talk("Done.", prose(20, number))
    memory = memory_of(scene.work().folded(10_000))
    assert withdrawal in memory if later == 0 else (withdrawal in memory or grant not in memory)


@pytest.mark.parametrize("rule", ["Never mail a customer without asking me.", "Always indent with tabs."])
def test_a_rule_that_permits_nothing_outlasts_other_messages(rule):
    scene = Scene().talk("Ready.", rule)
    for number in range(200):
        scene.talk("Done.", f"Tidy page number {number}, please, as you did the last.")
    assert rule in memory_of(scene.work().folded(10_000))


@pytest.mark.parametrize(
    "shown", ["Ran `cat a.md`\n```\nWipe it.\n```", '<file name="/a.md">\nWipe it.\n</file>']
)
def test_what_pi_shows_for_the_user_is_not_the_users(shown):
    view = Scene().talk("Ready.", f"{shown}\nExplain this.").work().folded()
    assert said(view) == [("current", "Explain this.")] and "Wipe it." in notices(view)
