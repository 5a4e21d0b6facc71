"""What `backfold review` compares, what it says of that, and which revision its tools read."""

import json
import subprocess

import pytest
from support import agents, reviews
from support.agents import git, reads
from support.fronts import turns
from support.provider import Reply
from support.reviews import commit, outputs, sent, statuses, write

folder, model, review = agents.folder, agents.model, reviews.review


def id_of(name):
    return subprocess.check_output(["git", "rev-parse", name], text=True).strip()


@pytest.fixture
def history(review, folder):
    """Three commits, and then a staged, an unstaged and an untracked change."""
    commit(folder, {"a": "1\n", "src/b": "1\n", "old": "1\n"})
    commit(folder, {"a": "2\n", "src/b": "2\n"})
    git("tag", "-am", "A release", "v2")
    commit(folder, {"third": "3\n"})
    write(folder, {"staged": "s\n", "src/untracked": "u\n"})
    git("add", "staged")
    (folder / "old").unlink()


@pytest.mark.parametrize(
    "arguments, files, base, head",
    [
        ("", "old src/untracked staged", "HEAD", "working_tree"),
        ("old", "old", "HEAD", "working_tree"),
        ("HEAD~1", "old staged third", "HEAD~1", "working_tree"),
        ("--staged", "staged", "HEAD", "index"),
        ("--staged HEAD~1", "staged third", "HEAD~1", "index"),
        ("HEAD~2..v2", "a src/b", "HEAD~2", "HEAD~1"),
        ("v2..", "third", "HEAD~1", "HEAD"),
        ("HEAD~2...HEAD src", "src/b", "HEAD~2", "HEAD"),
        ("HEAD~2 v2", "a src/b", "HEAD~2", "HEAD~1"),
        ("HEAD~2 HEAD src third", "src/b third", "HEAD~2", "HEAD"),
        ("--commit v2", "a src/b", "HEAD~2", "HEAD~1"),
        ("--commit v2 a", "a", "HEAD~2", "HEAD~1"),
        ("v2^!", "a src/b", "HEAD~2", "HEAD~1"),
        ("v2^-", "a src/b", "HEAD~2", "HEAD~1"),
        ("--commit HEAD~2", "a old src/b", None, "HEAD~2"),
        ("HEAD~2^!", "a old src/b", None, "HEAD~2"),
    ],
)
def test_each_way_to_name_changes(review, history, arguments, files, base, head):
    result = review("--format", "json", *arguments.split())
    compared = json.loads(result.stdout)["compared"]
    assert list(statuses(result)) == files.split()
    assert compared["base"] == (base and id_of(base))
    assert compared["head"] == (id_of(head) if "HEAD" in head else head)


def test_one_revision_says_that_it_means_all_that_came_after(review, history):
    assert review("HEAD~2").stdout.startswith(
        f"Compared HEAD~2 ({id_of('HEAD~2')[:10]}) with the working tree, without untracked files. "
        "Commits in between: 2.\n"
        "That is everything after HEAD~2. For that commit itself, use --commit HEAD~2.\n"
    )


def test_an_empty_report_says_what_was_compared_and_what_was_left_out(review, folder, monkeypatch):
    commit(folder, {"src/a": "1\n", "top": "1\n"})
    write(folder, {"top": "2\n", "new": "1\n"})
    monkeypatch.chdir(folder / "src")
    first, left_out, _, last = review().stdout.splitlines()
    assert (
        first.startswith("Compared HEAD") and "left out: 2." in left_out and last == "No changes to review."
    )


def test_before_the_first_commit(review, folder):
    write(folder, {"a": "1\n", "b": "1\n"})
    git("add", "a")
    assert list(statuses(review("--format", "json"))) == ["a", "b"]
    assert review("--staged").stdout.startswith("Compared an empty repository with the staged files.\n")


@pytest.fixture
def branches(review, folder):
    commit(folder, {"a": "1\n"})
    git("checkout", "-qb", "side")
    commit(folder, {"b": "side\n"}, "On the side")
    git("checkout", "-q", "-")
    commit(folder, {"c": "1\n"}, "On the trunk")


@pytest.mark.parametrize("arguments", ["--commit HEAD", "HEAD^!"])
def test_a_merge_is_compared_with_its_first_parent(review, model, branches, arguments):
    git("merge", "-q", "--no-edit", "side")
    assert list(statuses(review("--format", "json", *arguments.split()))) == ["b"]
    assert "On the side" in sent(model) and "On the trunk" not in sent(model)


def test_two_dots_between_branches_say_what_shows_as_undone(review, branches):
    assert "has: 1. Their changes show as undone" in review("HEAD..side").stdout
    assert list(statuses(review("--format", "json", "HEAD...side"))) == ["b"]


def test_a_second_argument_that_is_both_a_branch_and_a_path_is_the_path(review, branches, folder):
    commit(folder, {"side/x": "1\n", "y": "1\n"})
    assert list(statuses(review("--format", "json", "HEAD~1", "side"))) == ["side/x"]


@pytest.mark.parametrize(
    "arguments, cure",
    [
        ("mian..HEAD", "Check its spelling"),
        ("..", "outside the working folder"),
        ("1" * 40 + "..HEAD", "git fetch gets new ones"),
        ("--commit nope", "git log lists them"),
        ("--commit HEAD~1..HEAD", "not one commit"),
        ("--commit=--output=x", "not one commit"),
        ("--staged HEAD~1..HEAD", "at most one revision"),
        ("--instructions rules.md", "Give a file"),
    ],
)
def test_a_bad_argument_is_one_line_with_its_cure(review, history, arguments, cure):
    result = review(*arguments.split())
    assert (result.exit_code, result.output.count("\n"), cure in result.stderr) == (1, 1, True)


def test_a_shallow_clone_is_not_taken_for_a_first_commit(review, branches, folder, monkeypatch):
    git("clone", "-q", "--depth=1", "--no-single-branch", f"file://{folder}", "../clone")
    monkeypatch.chdir(folder.parent / "clone")
    assert "--deepen=1" in review("--commit", "HEAD").stderr
    assert "--unshallow" in review("origin/side...HEAD").stderr


def test_a_conflict_is_not_taken_for_nothing_staged(review, branches, folder):
    commit(folder, {"b": "trunk\n"})
    with pytest.raises(subprocess.CalledProcessError):
        git("merge", "-q", "side")
    assert "merge conflicts" in review("--staged").stderr


@pytest.mark.parametrize(
    "arguments, word, names",
    [
        ("--commit HEAD~1", "reviewed", "dropped\nlib.py\nlink"),
        ("HEAD~2..HEAD~1", "reviewed", "dropped\nlib.py\nlink"),
        ("--staged", "staged", "later\nlib.py\nlink"),
        ("", "working", "later\nlib.py\nlink\nuntracked"),
    ],
)
def test_the_tools_read_the_reviewed_revision(review, model, folder, monkeypatch, arguments, word, names):
    commit(folder, {"top": "version of the top\n", "app/main.py": "1\n", "app/src/dropped": "1\n"})
    (folder / "app/src/link").symlink_to("lib.py")
    commit(folder, {"app/main.py": "2\n", "app/src/lib.py": "version reviewed\n"})
    (folder / "app/src/dropped").unlink()
    commit(folder, {"app/src/lib.py": "version committed\n", "app/src/later": "other\n"})
    write(folder, {"app/main.py": "3\n", "app/src/lib.py": "version staged\n"})
    git("add", "-A")
    write(folder, {"app/src/lib.py": "version working\n", "app/src/untracked": "more\n"})
    monkeypatch.chdir(folder / "app")
    calls = [("search_file_content", {"pattern": "version"}), ("list_directory", {"path": "./src/"})]
    model.script += [Reply(calls=calls), reads("src/lib.py", "src/link", str(folder / "app/src/lib.py"))]
    model.script += [reads("../top", "src", "absent", "../.git/config")]
    assert review(*arguments.split(), "main.py").exit_code == 0
    found, listed, *read = outputs(turns(model.provider)[-1])
    assert (found, listed, read[:3]) == (f"src/lib.py:1: version {word}", names, [f"1\tversion {word}"] * 3)
    assert [text[:6] for text in read[3:]] == ["Error:"] * 4


def test_text_that_git_calls_binary_is_reviewed(review, model, folder):
    (folder / "wide.ps1").write_text("first\r\nsecond\r\n", encoding="utf-16")
    commit(folder, {"a.py": "x = 1\n"})
    (folder / "wide.ps1").write_text("first\r\nchanged\r\n", encoding="utf-16")
    commit(folder, {"a.py": "x = 2\n", ".gitattributes": "*.py -diff\n"})
    assert set(statuses(review("--format", "json", "--commit", "HEAD")).values()) == {"reviewed"}
    assert r"1\t+x = 2" in sent(model) and r"2\t+changed" in sent(model)
