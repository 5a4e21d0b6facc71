"""What an output shows: what was printed, whether the call failed, and what it started or touched."""

import json

import pytest
from support.scenes import Scene, state

from backfold.clients import outputs
from backfold.clients.calls import Call
from backfold.memory.quoted import SKILLS
from backfold.memory.tasks import CHANGED, READ, RUNNING, TASKS

DONE = "Script completed\nWall time 0.1 seconds\nOutput:\n"
FAILED = "Script failed\nWall time 0.1 seconds\nOutput:\nScript error:\n"
PATCH = 'await tools.apply_patch("*** Begin Patch\\n*** Add File: a.py\\n+x\\n*** End Patch");'
TEST = 'text(await tools.exec_command({cmd: "make test"}));'


def shell(command):
    return Call("bash", json.dumps({"command": command}))


@pytest.mark.parametrize(
    ("output", "note"),
    [
        (
            "12 passed\n<bash_metadata>\nbash tool terminated command after 9 ms\n</bash_metadata>",
            "terminated",
        ),
        ("12 passed\n<bash_metadata>\nUser aborted the command\n</bash_metadata>", "aborted"),
        ("12 passed\n\nCommand timed out after 30 seconds", "timed out"),
        ("12 passed\n<error>Command was aborted before completion</error>", "aborted"),
        ("Command was automatically cancelled because it exceeded the timeout.\n12 passed", "cancelled"),
        ("Output: 12 passed\nSignal: 15\nProcess Group PGID: 7", "Signal: 15"),
        ("12 passed\n[The command timed out after 9 seconds.]\n[Current working directory: /a]", "timed out"),
        ("The command 'make test' was cancelled because it took more than 30 seconds.", "cancelled"),
        ("The last command <command>make test</command> timed out and has been killed.", "killed"),
        ("Script terminated\nWall time 9 seconds\nOutput:\n12 passed", "terminated"),
        ('{"stdout": "12 passed", "stderr": "", "interrupted": true}', "interrupted"),
        ('{"output": "12 passed", "exit_code": 0, "timed_out": true}', "timed out"),
        ('{"output": "12 passed", "error": "Command timed out"}', "timed out"),
        ("12 passed\nKilled", "Killed"),
        ("12 passed\n命令执行超时", "超时"),
    ],
)
def test_a_command_that_was_cut_short_failed(output, note):
    assert outputs.failed(shell("make test"), output)
    assert note in outputs.unwrapped(output)


@pytest.mark.parametrize(
    ("command", "output", "failed"),
    [
        ("make test", "  command timed out is retried\n12 passed", False),
        ("make test", "Process terminated successfully", False),
        ("make test", "Command timed out and was moved to the background (ID: b7)", False),
        ("cat log", "Process exited with code 0\nOutput:\nCommand timed out", False),
        ("kill 7 && echo Killed", "Killed", False),
        ("make test", "1 failed\n[The command completed with exit code 2.]", True),
        ("grep -n x a.py", "Command exited with code 1", False),
        ("cd src && git log | rg x", "Output: (empty)\nExit Code: 1\nProcess Group PGID: 7", False),
        ("ls; git grep x", "Exit code 1\na.py", False),
        ("rg x", '{"output": "", "metadata": {"exit_code": 1}}', False),
        ("rg '('", "Exit code 2\nrg: unclosed group", True),
        ("cd nowhere && grep x a.py", "Exit code 1\ncd: nowhere: No such file or directory", True),
        ("make && grep x log", "Exit code 1\nstopped at step 3", True),
        ("grep -q x a.py && ./check", "Exit code 1", True),
    ],
)
def test_whether_a_command_failed(command, output, failed):
    assert outputs.failed(shell(command), output, flagged="Exit code" in output) is failed


def test_no_match_fails_an_edit_and_not_a_search():
    search, edit = Call("Grep", '{"pattern": "x"}'), Call("edit", '{"path": "a.py", "new_string": "x"}')
    assert not outputs.failed(search, 'No matches found for pattern "x".')
    assert not outputs.failed(search, "No files found", flagged=True)
    assert outputs.failed(edit, "No match found")


@pytest.mark.parametrize(
    "frame",
    [
        "%s",
        "Output: %s\nExit Code: 1\nProcess Group PGID: 7",
        "Command: ls\nDirectory: (root)\nOutput: %s\nError: (none)\nExit Code: 0\nSignal: (none)",
        "Chunk ID: a1\nWall time: 0.1 seconds\nProcess exited with code 0\nOutput:\n%s\n",
        '{"output": "%s", "metadata": {"exit_code": 0}}',
        DONE + '{"chunk_id": "a1", "exit_code": 0, "output": "%s"}',
        "%s\n[The command completed with exit code 0.]\n[Current working directory: /a]",
        "%s\n\nCommand exited with code 2",
        "Exit code 1\n%s",
        "OBSERVATION:\n%s\n(Open file: n/a)\n(Current directory: /a)\nbash-$",
        "<returncode>0</returncode>\n<output>\n%s\n</output>",
    ],
)
@pytest.mark.parametrize("printed", ["</html>", ""])
def test_what_was_printed(frame, printed):
    assert outputs.unwrapped(frame % printed) == printed


def test_a_result_that_is_data_stays_whole():
    assert "R-7" in outputs.unwrapped('{"message": "Refunded.", "refund": "R-7"}')


@pytest.mark.parametrize(
    ("output", "id"),
    [
        ("Spawned successfully.\nagent_id: auditor@audit\nThe agent is now running.", "auditor"),
        ('{"status": "teammate_spawned", "teammate_id": "t1"}', "t1"),
        ("Launched async subagent. task_id: t1", "t1"),
        ('<task id="ses_1" state="running">', "ses_1"),
        ("The agent is now running in the background.", "scout"),
        ("子代理已启动。", "scout"),
        ("Started the server and found that it pays twice.", None),
        ("The worker is running twice, so it pays twice.", None),
    ],
)
def test_a_receipt_is_no_report(output, id):
    call = Call("Task", '{"name": "scout", "description": "Audit", "prompt": "Audit the job."}')
    assert outputs.started(call, output) == id


def after_script(source, output, section):
    return [*state(Scene().call("exec", {"input": source}, output).work().folded(), section)]


@pytest.mark.parametrize(
    ("output", "changed"),
    [
        (DONE + '{"exit_code": 2, "output": "1 failed"}', ["a.py"]),
        (DONE + "error: the text was not found", ["a.py"]),
        (FAILED + "Exit code: 2\nOutput:\n1 failed", ["a.py"]),
        (FAILED + "apply_patch verification failed: no such lines", []),
        (DONE + "caught: apply_patch verification failed", []),
    ],
)
def test_each_call_of_a_script_has_its_own_outcome(output, changed):
    assert after_script(PATCH + TEST, output, CHANGED) == changed


def test_a_script_keeps_tasks_loads_skills_and_starts_work():
    plan = 'await tools.update_plan({plan: [{step: "ship it", status: "pending"}]});'
    assert after_script(plan + TEST, DONE + "Exit code: 1", TASKS) == ["[pending] ship it"]
    assert after_script('tools.exec_command({cmd: "cat pdf/SKILL.md"})', DONE + "Use tabs.", SKILLS) == [
        "pdf"
    ]
    for output in DONE + '{"session_id": 7, "output": "done"}', "Script running with cell ID 7\nOutput:\n":
        assert after_script(PATCH + TEST, output, RUNNING) == ["7 (command): make test"]


@pytest.mark.parametrize(
    ("commands", "changed", "read"),
    [
        (["touch /shop/a.py", "rm ./a.py"], ["/shop/a.py (deleted)"], []),
        (["cat a.py", "cat /shop/a.py"], [], ["a.py"]),
        (
            ["touch /shop/a/x.py /shop/b/x.py", "rm x.py"],
            ["/shop/a/x.py", "/shop/b/x.py", "x.py (deleted)"],
            [],
        ),
        (["(cd web && touch a.js); cd api && cat ../b.py"], ["web/a.js"], ["b.py"]),
        (["touch app/a.py", "rm -r app/"], ["app (deleted)"], []),
        (["mv a.py lib/"], ["a.py (deleted)", "lib/a.py"], []),
        (["# if a > b\n[[ a > b ]] && tail -n +5 log; git rm --cached c.py"], [], ["log"]),
        (["sed -i -e 1d -e /x/d a.py"], ["a.py"], []),
        (["apply_patch <<E\n*** Update File: a.py\n*** Move to: b.py\nE"], ["a.py (deleted)", "b.py"], []),
    ],
)
def test_each_file_is_listed_once_and_truly(commands, changed, read):
    scene = Scene()
    for command in commands:
        scene.call("bash", {"command": command}, "")
    view = scene.work().folded()
    assert ([*state(view, CHANGED)], [*state(view, READ)]) == (changed, read)


def test_files_of_one_name_in_two_folders_stay_apart():
    scene = Scene().hear("<cwd>/shop</cwd>")
    for command, folder in ("cat a.py", "/shop"), ("touch a.py", "/till"):
        scene.call("exec_command", {"cmd": command, "workdir": folder}, "")
    view = scene.work().folded()
    assert ([*state(view, CHANGED)], [*state(view, READ)]) == (["/till/a.py"], ["a.py"])
