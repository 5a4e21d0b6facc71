"""How often `recall` returns what was asked for, beside SQLite FTS5 in the same space.

python benchmarks/recall.py --locomo locomo10.json --sessions sessions/*.json
"""

import argparse
import json
import random
import re
import sqlite3
import time
from pathlib import Path

from common import print_table, read, read_file

from backfold.recall.answering import recall
from backfold.recall.archive import Archive
from backfold.transcript.counting import estimate

ALLOWANCES = (2_500, 600)  # tokens: the most, and what a window of about 6,000 gives
ADVERSARIAL = 5  # LoCoMo's category of questions that the conversation does not answer
NAME = re.compile(r"[A-Za-z]\w*[_./]\w[\w./]{4,}\w")
PER_SESSION = 20


def originals_of(transcript):
    archive = Archive()
    for entry in transcript.entries:
        archive.add(entry)
    return archive.originals()


def ours(originals):
    return lambda query, tokens: recall(originals, query, tokens, estimate)


def fts5(originals):
    """BM25 over Porter stems. Hits have our labels, and are whole if they fit in half of the allowance."""
    database = sqlite3.connect(":memory:")
    database.execute("CREATE VIRTUAL TABLE t USING fts5(author, text, tokenize='porter unicode61')")
    rows = [(one.author, one.text.encode("utf-8", "replace").decode()) for one in originals]
    database.executemany("INSERT INTO t VALUES (?, ?)", rows)
    select = "SELECT rowid, snippet(t, 1, '', '', '…', 64) FROM t WHERE t MATCH ? ORDER BY rank LIMIT 100"

    def search(query, tokens):
        result = ""
        words = " OR ".join(f'"{word}"' for word in re.findall(r"\w+", query))
        for row, snippet in database.execute(select, [words]):
            one = originals[row - 1]
            block = f"\n\n{one.label}\n{one.text if estimate(one.text) <= tokens / 2 else snippet}"
            if (tokens := tokens - estimate(block)) < 0:
                break
            result += block
        return result

    return search


def dialogue(sample, *, names):
    """A LoCoMo conversation's originals, and each question with the texts of its evidence."""
    talk = sample["conversation"]
    turns = [turn for key, session in talk.items() if re.fullmatch(r"session_\d+", key) for turn in session]
    roles = {talk["speaker_a"]: "user", talk["speaker_b"]: "assistant"}
    messages = [
        {"role": roles[turn["speaker"]], "content": turn["text"]}
        | ({"name": turn["speaker"]} if names else {})
        for turn in turns
    ]
    texts = {turn["dia_id"]: turn["text"] for turn in turns}
    questions = [
        (one["question"], [texts[id] for id in re.findall(r"D\d+:\d+", str(one["evidence"])) if id in texts])
        for one in sample["qa"]
        if one["category"] != ADVERSARIAL
    ]
    return originals_of(read({"messages": messages})[1]), [one for one in questions if one[1]]


def lookups(originals, kind):
    """Queries made from lines of the originals, each with the one line that it is meant to find."""
    draw = random.Random(0)
    lines = {line.strip() for one in originals for line in re.split(r"\n|\\n", one.text)}
    everything, questions = "\n".join(lines), []
    lines = sorted(line for line in lines if 40 <= len(line) <= 200)
    for line in draw.sample(lines, min(len(lines), 50 * PER_SESSION)):
        words = list(dict.fromkeys(re.findall(r"[a-z]{4,}", line.lower())))
        if kind == "a name or path":
            query = next((name for name in NAME.findall(line) if everything.count(name) == 1), "")
        elif kind == "a piece of a line":
            query = line[5:35] if everything.count(line[5:35]) == 1 else ""
        else:
            some = draw.sample(words, 4) if len(words) >= 4 else []
            alone = some and sum(all(word in other.lower() for word in some) for other in lines) == 1
            query = " ".join(some) if alone else ""
        questions += [(query, [line])] if re.search(r"\w", query) else []
        if len(questions) == PER_SESSION:
            break
    return questions


def measure(name, cases):
    for tokens in ALLOWANCES:
        for system in (ours, fts5):
            marks, used = [], 0
            for originals, questions in cases:
                search, texts = system(originals), {one.ref: one.text for one in originals}
                for query, evidence in questions:
                    result = search(query, tokens)
                    top = [texts.get(ref, "") for ref in re.findall(r"\n\nref:(\w+) \(", result)[:5]]
                    whole = [text in result for text in evidence]
                    hit = any(text in shown for text in evidence for shown in top)
                    marks.append((hit, any(whole), all(whole)))
                    used += estimate(result) / tokens
            shares = [f"{sum(column) / len(marks):.1%}" for column in zip(*marks, strict=True)]
            label = "backfold" if system is ours else "FTS5"
            yield [name, len(marks), tokens, label, *shares, f"{used / len(marks):.0%}"]


def timing(originals):
    size = sum(len(one.text) for one in originals) / 1e6
    for query in ("src/main.py", "why did the test of the config file fail with a timeout error"):
        began = time.perf_counter()
        recall(originals, query, ALLOWANCES[0], estimate)
        print(f"{time.perf_counter() - began:.2f} s for {query!r} in {size:.1f} MB")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--locomo", type=Path, help="locomo10.json, from snap-research/locomo")
    parser.add_argument("--only", nargs="*", help="some of its conversations, such as conv-30")
    parser.add_argument("--sessions", nargs="*", default=[], help="agent transcripts")
    given = parser.parse_args()
    header = ["queries", "number", "tokens", "system", "hit@5", "some evidence whole", "all of it", "used"]
    if given.locomo:
        samples = json.loads(given.locomo.read_bytes())
        samples = [one for one in samples if not given.only or one["sample_id"] in given.only]
        named, nameless = ([dialogue(one, names=names) for one in samples] for names in (True, False))
        print_table(header, [*measure("LoCoMo", named), *measure("LoCoMo, no speakers' names", nameless)])
    if sessions := [originals_of(read_file(path)[1]) for path in given.sessions]:
        kinds = ("a name or path", "a piece of a line", "four words of a line")
        cases = {kind: [(one, lookups(one, kind)) for one in sessions] for kind in kinds}
        print_table(header, (row for kind in kinds for row in measure(kind, cases[kind])))
        timing([one for session in sessions for one in session] * 2)


if __name__ == "__main__":
    main()
