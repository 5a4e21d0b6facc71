"""The calls that a script makes."""

from __future__ import annotations

import json

import pytest

from backfold.clients.calls import Call
from backfold.clients.effects import fold_focus, touched_by
from backfold.clients.scripts import calls_in

PATCH = '*** Begin Patch\n*** Add File: src/till.rs\n+fn all() -> Vec<Item> { a > b; "x" }\n*** End Patch'


@pytest.mark.parametrize(
    ("source", "commands"),
    [
        ('text((await tools.exec_command({cmd:"cat a.py"})).output)', ["cat a.py"]),
        ("const cmd = 'ls \\'a\\''\nawait tools.exec_command({cmd, yield_time_ms: 1000})", ["ls 'a'"]),
        ('const d = "src", n = 4; tools.exec_command({"cmd": `head -${n} ${d}/` + "a"})', ["head -4 src/a"]),
        ("tools.exec_command({cmd: `cat ${await find(`a`)}.py`})", ["cat ${…}.py"]),
        ("tools['exec_command']({cmd: String.raw`grep '\\n' a`})", ["grep '\\n' a"]),
        ('let c = "a"; c += " b"; tools.exec_command({cmd: [c, "c"].join(" && ")})', ["a b && c"]),
        ('let c = "a"; c = pick(); tools.exec_command({cmd: c})', [""]),
        ('const c = ok ? "a" : "b"; tools.exec_command({cmd: c})', [""]),
        ('const cmd = "a"; const run = (cmd) => tools.exec_command({cmd})', [""]),
        (
            'for (const f of ["a", "b"]) text(await tools.exec_command({cmd: "cat " + f}));',
            ["cat a", "cat b"],
        ),
        ('const l = [["x", "a"], ["y", "b"]]; l.map(async ([n, cmd], i) => tools.shell({cmd}))', ["a", "b"]),
        ('const l = [{c: "a"}]; for (const o of l) { tools.shell({...{cmd: o.c}}) }', ["a"]),
        ('await Promise.all([tools.shell({cmd: "a"}), tools.shell({cmd: "b"})])', ["a", "b"]),
        ('// tools.shell({cmd: "a"})\n/* tools.shell({}) */ text("tools.shell({})")', []),
        ('s.replace(/["(]/g, ""); tools.shell({cmd: "echo \\ud83d\\ude00"})', ["echo 😀"]),
    ],
)
def test_a_script_shows_its_calls(source: str, commands: list[str]) -> None:
    assert [call.command for call in calls_in(Call("exec", source))] == commands


def test_a_script_is_no_shell_command() -> None:
    source = f"const patch = {json.dumps(PATCH)};\ntext(await tools.apply_patch(patch));"
    for call in Call("exec", source), Call("exec", json.dumps({"input": source})):
        assert not call.command
        assert touched_by(call) == (["src/till.rs"], [])


def test_a_path_that_the_script_computes_is_not_listed() -> None:
    assert touched_by(Call("exec", "tools.apply_patch(`*** Add File: ${name()}.rs\n+a`)")) == ([], [])


def test_a_shell_of_the_same_name_is_no_script() -> None:
    call = Call("exec", '{"command": "rm a.py"}')
    assert calls_in(call) == (call,)


def test_a_script_asks_for_a_fold() -> None:
    source = 'const focus = "the tests"; await tools.mcp__backfold__fold_context({focus})'
    assert fold_focus(Call("exec", source)) == "the tests"
    assert fold_focus(Call("exec", f"// {source}")) is None


@pytest.mark.parametrize(
    "rest",
    [
        'let a = "xx";' + "a = a + a;" * 200,
        "let a = [1];" + "a = [a, a];" * 200,
        "const l = [1, 2, 3, 4, 5, 6];" + "for (const x of l) {" * 30 + "}" * 30,
        "x = a" + ".b" * 5000,
        "x = " * 5000,
    ],
    ids=["text", "list", "loops", "members", "assignments"],
)
def test_a_script_that_multiplies_itself_is_read_as_far_as_that(rest: str) -> None:
    assert [call.command for call in calls_in(Call("exec", f'tools.shell({{cmd: "ls"}}); {rest}'))] == ["ls"]
