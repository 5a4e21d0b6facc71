"""The markers that clients, such as coding agents, leave in a conversation."""

from __future__ import annotations

import re

SESSION_CONTEXT = "<session_context>"  # opens the first message of Gemini CLI
COLLAPSED = "[Tool output collapsed from previous turn"  # Gemini CLI's note on a result that it cut

# Clients wrap injected text in these tags.
_INJECTED_TAGS = (
    r"(?:hook|context_window|ide|local-command)[-_][\w-]{1,40}|budget:\w{1,40}"
    # People mark up their own text too, as in <system_design> or <extra_instructions>.
    r"|(?:system|session|environments?|runtime|workspace|token|budget)[-_](?:reminder|warning|message|notice"
    r"|note|info|context|details|state|status|update|event|usage|count|limit|start|alert|hint|instruction|interrupt|memory|summary"
    r"|metadata|remaining)[\w-]{0,30}"
    r"|(?!(?:additional|extra|special|important|new|my|task|output|format\w{0,4})[-_])[\w-]{1,40}[-_]instructions"
    r"|[\w-]{1,40}[-_](?:reminder|notification|hook|tokens)|(?:token|context)[-_]budget"
    r"|[\w-]{1,40}_internal_context"
    r"|turn_aborted|skill|bash-(?:input|stdout|stderr)|command-(?:name|message|args)|user_shell_command"
    r"|state_snapshot|collaboration_mode|model_switch|cross-session-message|teammate-message|EXTRA_INFO"
    r"|editorContext|reminderInstructions|additional_data|user_info|task(?= id=)"
)
_INJECTED_OPEN = rf"[ \t]*<({_INJECTED_TAGS})(?: [^<>\n]{{0,300}})?>"
# A text that starts like this is injected as a whole.
_INJECTED_START = (
    r"\s*(?:# AGENTS\.md instructions|Base directory for this skill:"
    r"|Caveat: The messages below were generated"
    r"|\[(?:SYSTEM NOTIFICATION|MESSAGE FROM NON-USER|Subagent hand-back"
    r"|SYSTEM\] This run is not complete"
    r"|Your previous response had no|ERROR\] You did not use a tool|TASK RESUMPTION\]|Stop hook feedback)"
    r"|(?:Stop|SubagentStop|SessionStart|(?:Pre|Post)ToolUse|UserPromptSubmit)(?::\S{1,80})? hook \w"
    r"|Operation stopped by hook:|Output token limit hit|Called the \w+ tool with the following input:"
    r"|(?s:<(env|environment|reminder|system|notice)>(?:(?!<\1>).)*</\1>\s*$)"
    r"|(?i:\[(?:system|automat(?:ed|ic)) (?:message|notice|note|reminder)[\]:][^?\n]*$)"
    r"|This session is being continued from a previous conversation|CRITICAL: Respond with TEXT ONLY"
    r"|Another language model started to solve this problem|Here is a summary of the conversation to date:"
    r"|# (?:task_progress RECOMMENDED|TODO LIST UPDATE REQUIRED)|Tool \[\w+\] was not executed because"
    r"|Here is (?:a summary of changes in )?the user's editor context"
    r"|System: (?:Please continue|Potential loop)"
    r"|Background execution update:|Message Type: \w+\nTask name:|Warning: apply_patch was requested"
    r"|The plan at \S+ has been approved, you can now|Attached (?:media|image\(s\)) from tool result:"
    r"|The following tool was executed by the user|Summarize the task tool output above and continue"
    r"|Continue if you have next steps, or stop and ask|Your tool call was malformed and could not"
    r"|Please always provide EXACTLY ONE action|(?:Format|Tool call) error:\n\n<error>"
    r"|Previous response had (?:warnings|parsing errors):|Analyze the tool result\. If requirements"
    r"|(?:What did we do so far\?|Tool loaded\.|Now proceed and carry out this plan\.)\s*$)"
)
# These take one line or paragraph, and what the user typed may follow.
_INJECTED_LINE = (
    r"\s*(?:\[Request interrupted by user[^\]\n]{0,40}\]?"
    r"|(?:Token usage: \d|You have [\d,]+ tokens left).*(?:\n.+)*+)"
)
# Of these, only the newest of each kind holds.
_ENVIRONMENT = (
    r"\s*(<(?:env\b|environment\w*|session_context|user_instructions|workspace_\w+|user_info)|# AGENTS\.md)"
)
# Clients put the user's request in one of these, and their own text around it.
_REQUEST = (
    r"(?s)\s*(?:<(task|user_message|feedback|answer)>(?P<a>.*)</\1>"
    r"|(?>(?:<(?:context|attachments|rules|project_layout)>.*)?<(userRequest|user_query)>)(?P<b>.*)</\3>"
    r"|# Context from my IDE setup:.*\n## My request for Codex:(?P<c>.*))\s*$"
)
# Claude Code's user field ends in the id of the run, in one of two spellings.
_RUN_ID = r'(?m)_session_[0-9a-f-]{36}$|"session_id": ?"[^"]{0,100}"'
# How coding agents tell the model which folder it is in.
_FOLDER = (
    r"(?m)(?:<cwd>|^[ \t*-]*(?:(?:Primary|Current) w|W)orking directory:|working in the directory:"
    r"|Workspace Directories:\*\*\s+-|^# Current Work\w+ Directory \()"
    r" ?((?:/|~|[A-Za-z]:[\\/])[^\n<)]{1,500})"
)
_QUOTED_FILE = (
    r"<system-reminder>\s*(?:(?:Called|Result of calling) the \w+ tool|Contents of "
    r"|Note: .{1,500} was modified|The user selected the lines)"
)
_BLOCKS = 200  # in one text
_TAIL = 20_000  # characters at the end of an output in which a client's additions are looked for


def split(text: str) -> tuple[str, list[str]]:
    """A user message's text without what the client added to it, and the additions."""
    if re.match(_INJECTED_START, text):
        at = _own_start(text)
        if at == len(text):
            return "", [text]
    else:
        at = line.end() if (line := re.match(_INJECTED_LINE, text)) else 0
    kept, added = [], [text[:at]] if at else []
    while len(added) < _BLOCKS and (opened := _next_block(text, at)):
        if not (end := _end_of(opened[1], text, opened.end())):
            break
        kept.append(text[at : opened.start()])
        added.append(text[opened.start() : end].strip())
        at = end
    rest = "".join([*kept, text[at:]])
    if request := re.match(_REQUEST, rest):
        return (request["a"] or request["b"] or request["c"] or "").strip(), added
    return rest.strip() if added or rest.isspace() else rest, added


def _own_start(text: str) -> int:
    """Where the user's words may start in a text that opens as the client's, since some clients join them."""
    if text.startswith("[TASK RESUMPTION]") and (at := text.find("\nNew instructions for task cont")) > 0:
        return at
    enclosed = text.startswith("# AGENTS.md") and text.partition("\n")[2].lstrip().startswith(
        "<INSTRUCTIONS>"
    )
    if enclosed and (at := text.rfind(closer := "</INSTRUCTIONS>")) > 0:
        return at + len(closer)
    return len(text)


def _next_block(text: str, at: int) -> re.Match[str] | None:
    """A block starts a line, or follows another."""
    if text.find("<", at) < 0:
        return None
    return re.compile(_INJECTED_OPEN).match(text, at) or re.compile(f"(?m)^{_INJECTED_OPEN}").search(text, at)


def _end_of(tag: str, text: str, at: int) -> int:
    """Where a block ends, or 0. A second closing tag in a row shows that the first was quoted."""
    end = 0
    for found in re.compile(rf"<(/?){re.escape(tag)}(?: [^<>\n]{{0,300}})?>").finditer(text, at):
        if end and not found[1]:
            break
        end = found.end() if found[1] else end
    return end


def appended(output: str) -> tuple[int, list[str]]:
    """Where the blocks start that a client has put after a tool's output, and those blocks."""
    end, blocks = len(output), list[str]()
    while closed := re.search(r"</([\w:-]{1,40})(?: [^<>\n]{0,80})?>\s*$", output[max(end - 150, 0) : end]):
        start = output.rfind(f"<{closed[1]}", max(len(output) - _TAIL, 0), end)
        if start < 0 or output[start - 1 : start].strip() or not re.match(_INJECTED_OPEN, output[start:end]):
            break
        blocks.insert(0, output[start:end].strip())
        end = start
    return end, blocks


def slash_command(blocks: list[str]) -> tuple[str, str]:
    """The command in a client's markup, and what was typed after it."""
    name, typed = (
        next((block.partition(">")[2].rpartition("</")[0] for block in blocks if block.startswith(tag)), "")
        for tag in ("<command-name>", "<command-args>")
    )
    return name.strip(), typed.strip()


def is_local_output(text: str) -> bool:
    """Whether it is the output of a slash command that the client ran itself, and that asks nothing."""
    return "<local-command-std" in text[:2000]


def skill_in(block: str) -> str:
    """The name of the skill whose instructions an injected block holds."""
    found = re.match(
        r"\s*(?:<skill>\s*<name>([^<\n]{1,200})|Base directory for this skill: (.{1,500}))", block
    )
    return (found[1] or re.split(r"[/\\]", found[2].rstrip("/\\\r "))[-1]) if found else ""


def quotes_file(block: str) -> bool:
    """Whether an injected block shows a file, as Claude Code does when the user mentions or edits one."""
    return bool(re.match(_QUOTED_FILE, block))


def announces_skill(output: str) -> bool:
    """Whether a result only says that a skill's instructions come in the next text."""
    return output.startswith("Launching skill: ") and len(output) < 300


def setting_of(block: str) -> tuple[str, bool]:
    """What an injected block is about, and whether it is known to describe the environment."""
    if known := re.match(_ENVIRONMENT, block):
        return known[1].lstrip("<# "), True
    tag, _, inside = block[:400].lstrip().partition(">")
    opening = " ".join(re.findall(r"[^\W\d]+", inside.strip().partition("\n")[0].partition(":")[0])[:5])
    return f"{tag[1:].partition(' ')[0]} {opening}" if tag.startswith("<") else "", False


def folder_in(text: str) -> str:
    found = re.search(_FOLDER, text[:100_000])
    return found[1].strip() if found else ""


def without_run_id(user: str) -> str:
    return re.sub(_RUN_ID, "", user)
