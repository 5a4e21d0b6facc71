"""The catalogue of phrases."""

import re
import subprocess
import sys
from pathlib import Path

import click
import pytest

import backfold
from backfold import Event
from backfold.cli import main
from backfold.exam.questions import KINDS
from backfold.memory import working
from backfold.phrases import LANGUAGES, REASONS, catalogue
from backfold.replay.simulation import STRATEGIES

PACKAGE = Path(backfold.__file__).parent
ENGLISH = catalogue("en")
EVERY_REASON = set().union(*REASONS.values())


def found_in(files, pattern):
    return {found for file in PACKAGE.glob(files) for found in re.findall(pattern, file.read_text("utf-8"))}


def test_every_phrase_has_a_chinese_twin_with_the_same_fields():
    assert list(catalogue("zh")) == list(ENGLISH)
    for key, chinese in catalogue("zh").items():
        assert key in ("page.of", "replay.answer", "replay.comma") or re.search("[\u4e00-\u9fff]", chinese), (
            key
        )
        assert not re.search("[\u4e00-\u9fff]|{}", ENGLISH[key]), key
        assert sorted(re.findall("{.*?}", ENGLISH[key])) == sorted(re.findall("{.*?}", chinese)), key


def test_every_phrase_that_is_named_exists():
    tables = "|".join({key.partition(".")[0] for key in ENGLISH})
    named = found_in("agents/**/*.py", rf'"((?:{tables})\.\w+)"')
    named |= found_in("**/*.py", r"""\bphrase\(["']([\w.]+)["']""")
    named |= {f"page.{name}" for name in found_in("watch/templates/live/*.html", r'say\("(\w+)"[,)]')}
    named |= {f"exam.{name}" for name in found_in("exam/*.py", r'say\(\s*"(\w+)"[,)]')}
    assert named - set(ENGLISH) == set()


def test_every_key_that_is_computed_from_a_table_exists():
    computed = {f"page.part_{row.name}" for row in working.TABLE}
    computed |= {
        f"replay.column_{re.sub('[ -]', '_', name)}{end}" for name in STRATEGIES for end in ("", "_is")
    }
    computed |= {f"notice.{name}" for name in found_in("**/*.py", r'\.(?:warn|passed_on)\(\s*"(\w+)"')}
    computed |= {f"exam.kind_{kind}" for kind in KINDS}
    computed |= found_in("**/*.py", r'"(notice\.\w+)"')
    assert computed - set(ENGLISH) == set()


def test_the_known_reasons_include_all_that_have_a_phrase_or_are_documented():
    phrased = re.findall(r"^(?:cause|event\.\w+)\.(\w+)$", "\n".join(ENGLISH), re.MULTILINE)
    manual = (Path(__file__).parents[2] / "docs/library.md").read_text("utf-8")
    table = manual.partition("| kind | meaning | reasons |")[2].partition("\n\n")[0]
    documented = set(re.findall(r"`(\w+)(?::N)?`", table))
    assert documented and {*phrased, *documented} <= {*EVERY_REASON, *REASONS}


@pytest.mark.parametrize("lang", LANGUAGES)
def test_every_known_event_has_a_message_of_its_own(lang):
    for kind, reasons in REASONS.items():
        for reason in reasons or [None]:
            message = Event(kind=kind, reason=reason).message(lang)
            assert message != catalogue(lang)["event.other"].format(kind=kind)
            assert not re.search(rf"(because |原因：){reason}", message)


def help_texts(command, name):
    yield name, command.get_help(click.Context(command))
    for word, subcommand in getattr(command, "commands", {}).items():
        yield from help_texts(subcommand, word)


def test_retired_words_stay_out_of_phrases_and_help():
    retired = r"(?i)compress|degrad|light mode|microcompact|thinking|context size|轻量|降级|摘录|思考|文件夹"
    released = r"\{\w+\}|/compress|backfold compress|(?m:^  compress )"  # a field, and the two commands
    texts = [*ENGLISH.items(), *catalogue("zh").items(), *help_texts(main, "backfold")]
    assert [key for key, text in texts if re.search(retired, re.sub(released, "", text))] == []


def test_chinese_keeps_the_word_for_compression_for_a_clients_own_compaction():
    found = [key for key, text in catalogue("zh").items() if "压缩" in text]
    assert [key for key in found if not re.search("compact|minified|client's own", ENGLISH[key], re.I)] == []


def test_an_unknown_language_is_refused():
    with pytest.raises(ValueError, match="unknown language 'fr': use en or zh"):
        Event(kind="started").message("fr")


def test_importing_a_session_reads_no_phrase():
    script = "import sys; from backfold import Session; print('tomllib' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], timeout=60, text=True) == "False\n"
