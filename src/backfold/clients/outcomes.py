"""Whether a call failed, where the API has no flag for it or the client sets none."""

from __future__ import annotations

import re

from backfold.clients.calls import by_plain_key, first, parsed

_FAILED = (
    r"(?i)[^\w#]{0,3}(?:OBSERVATION:\s*)?(?:tool_use_error>|error\b|failed\b|fatal:|could not|couldn't"
    r"|cannot\b|unable to|invalid\b|permission denied|no (?:replacement|match|such file|changes)"
    r"|apply_patch \w+ failed"
    r"|the tool execution failed|tool (?:call |execution )?(?:failed|error|was not approved)"
    r"|an error occurred|your proposed edit has introduced|operation cancel|(?:file|string|text) not found"
    r"|(?:edit|write|patch|replace\w*|update) (?:failed|rejected)|old_?\w+ (?:was )?not found"
    r"|(?-i:\w*(?:Error|Exception)):|错误|失败)"
)
_DID = r"(?i)success|\b(?:ok|applied|updated|edited|wrote|written|created|replaced|saved|deleted|inserted)\b"
_DID_NOT = (
    r"(?i)\b(?:not|nothing|cannot|unable|must|denied|failed|read-only|ambiguous|refus\w+"
    r"|multiple (?:match|occurrence)\w*"
    r"|no (?:match|such|occurrence|change)\w*|0 (?:match|occurrence|replacement)\w*|found \d+ \w+)\b|n't\b"
    r"|未找到|找不到|不存在|无法"
)
_FRAME = (
    r"</?\w+>\s*$|Process Group PGID|Signal: |OBSERVATION:|\[(?:The command|Command|Current|Python) "
    r"|\((?:Open file|Current dir)|bash-\$"
)
_EXIT = (
    r"(?im)^(?:<returncode>|\[?(?:process |command )?(?:exited with|finished with exit|exit) ?code:? )(-?\d+)"
)


def unwrapped(output: str) -> str:
    """What a command printed, where its client wraps that in JSON or puts its own lines first."""
    if isinstance(found := parsed(output) if len(output) < 200_000 else None, dict):
        return first(by_plain_key(found), "output stdout error message") or output
    header = re.match(
        r"(?:(?:Chunk ID|Wall time|Process|Exit code|Original token count)\b.*\n)*Output:\s", output
    )
    return output[header.end() :] if header else output


def failed(output: str, *, command: bool) -> bool:
    """A command's exit code has the last word, since it may print anything."""
    if output[:1] == "{" and len(output) < 200_000 and isinstance(found := parsed(output), dict):
        fields, extra = by_plain_key(found), found.get("metadata")
        code = first(fields | by_plain_key(extra if isinstance(extra, dict) else {}), "exitcode returncode")
        denied = (
            fields.get("success") is False or fields.get("ok") is False or fields.get("status") == "error"
        )
        return code != "0" if code else denied or bool(fields.get("error"))
    exited = re.search(_EXIT, output[:200]) or (command and re.search(_EXIT, output[-300:]))
    return exited[1] != "0" if exited else bool(re.match(_FAILED, output))


def changed_nothing(output: str) -> bool:
    """Whether an edit's result objects and reports nothing done. Each tool has its own words."""
    opening = re.sub(r"`[^`]*`|\S*(?:/|\.\w)\S*", "", output.lstrip()[:300].partition("\n")[0])
    # Some tools answer with the file's text.
    if re.match(r'[{#/*"<]|\[\{|--|\d+[\t:|→]', output.lstrip()[:20]) or not re.search(_DID_NOT, opening):
        return False
    reported = (
        clause[: did.start()] for clause in re.split("[,;.]", opening) if (did := re.search(_DID, clause))
    )
    return all(re.search(_DID_NOT, before) and not re.match(r"(?i)\s*found", before) for before in reported)


def is_frame(line: str) -> bool:
    """Whether a line of a command's output is the client's."""
    return bool(re.match(_EXIT, line) or re.match(_FRAME, line))
