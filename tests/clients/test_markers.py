"""The table of clients, and their markers."""

import subprocess
import sys

import pytest

from backfold.clients import CLIENTS, history, kinds, markers, outputs, replies
from backfold.clients.launching import Launcher, launcher_of
from backfold.clients.logs import LogReader

OWNED = [(client.name, marker) for client in CLIENTS for marker in client.markers]
# What backfold must conclude from an example, for the kinds on which the user's words depend.
CONCLUSIONS = {
    kinds.OPENING: lambda text: markers.split(text)[0] == "",
    kinds.PREFACE: lambda text: markers.split(f"{text}\n\nFix it.")[0].endswith("Fix it."),
    kinds.REQUEST: lambda text: markers.split(text)[0] == "Fix it.",
    kinds.REFUSAL: lambda text: replies.refusal(text, known_only=True) is not None,
    kinds.MID_TURN: lambda text: replies.mid_turn(f"{text} Fix it.").endswith("Fix it."),
    kinds.OUTPUT_HEADER: lambda text: outputs.wrapped(text, after_call=False).sure,
}


def test_every_marker_matches_its_example_alone_and_among_all_of_its_kind():
    for owner, marker in OWNED:
        alone = marker.kind.compiled([marker.regex]).search(marker.example)
        joined = markers.pattern(marker.kind).search(marker.example)
        assert alone and joined, (owner, marker.example)
        assert markers.value_of(alone) == markers.value_of(joined), (owner, marker.example)


def test_an_example_is_read_as_its_kind_says():
    for owner, marker in OWNED:
        if concludes := CONCLUSIONS.get(marker.kind):
            assert concludes(marker.example), (owner, marker.example)


def test_every_kind_has_a_marker_and_none_matches_what_a_person_types():
    every_kind = {kind for kind in vars(kinds).values() if isinstance(kind, kinds.MarkerKind)}
    assert every_kind == {marker.kind for _, marker in OWNED}
    for kind in every_kind:
        assert not markers.pattern(kind).search("Please mend the cart."), markers.pattern(kind)


def test_a_run_id_is_dropped_only_at_the_end_of_the_user_field():
    user = "user_1_session_0a1b2c3d-0000-4000-8000-0a1b2c3d4e5f"
    assert markers.without_run_id(user) == "user_1"
    assert markers.without_run_id(f"{user}\nann") == f"{user}\nann"


def test_a_kind_with_no_marker_matches_nothing():
    assert not kinds.OPENING.compiled([]).search("Please mend the cart.")


@pytest.mark.parametrize(
    "client", [one for one in CLIENTS if one.log or one.launcher], ids=lambda one: one.name
)
def test_the_parts_that_a_client_names_exist(client):
    assert not client.log or isinstance(history.readers()[client.name], LogReader)
    assert not client.launcher or isinstance(launcher_of(client), Launcher)


def test_a_session_imports_no_launcher():
    script = "import sys; from backfold import Session; print([m for m in sys.modules if 'launch' in m])"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"
