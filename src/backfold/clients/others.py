"""The markers that any client may write, and the agents of which only a few markers are known."""

from __future__ import annotations

from backfold.clients import kinds
from backfold.clients.client import Client, Marker, Subscription

_PICTURE = r"(?:screen(?:shot)?|capture|snapshot|image|picture|frame|display|page|window)"
_SAME = (
    r"(?:unchanged|identical|duplicate|the same\b|same as\b|(?:not|n't) changed?|no(?:thing)? (?:has )?change"
    r"|changed\W{1,4}false)"
)

# People mark up their own text too, as in <system_design> or <extra_instructions>, so these rules are narrow.
_ANY_CLIENT = (
    Marker(kinds.TAG, "<hook_context>", r"(?:hook|context_window)[-_][\w-]{1,40}"),
    Marker(
        kinds.TAG,
        "<system-reminder>",
        r"(?:system|session|environments?|runtime|workspace|token|budget)[-_](?:reminder|warning|message"
        r"|notice|note|info|context|details|state|status|update|event|usage|count|limit|start|alert|hint"
        r"|instruction|interrupt|memory|summary|metadata|remaining)[\w-]{0,30}",
    ),
    Marker(
        kinds.TAG,
        "<user_instructions>",
        r"(?!(?:additional|extra|special|important|new|my|task|output|format\w{0,4})[-_])"
        r"[\w-]{1,40}[-_]instructions",
    ),
    Marker(kinds.TAG, "<task-notification>", r"[\w-]{1,40}[-_](?:reminder|notification|hook|tokens)"),
    Marker(kinds.TAG, "<token_budget>", r"(?:token|context)[-_]budget|budget:\w{1,40}"),
    Marker(
        kinds.OPENING,
        "<env>\ncwd: /shop\n</env>",
        r"(?s:<(?P<note>env|environment|reminder|system|notice)>(?:(?!<(?P=note)>).)*</(?P=note)>\s*$)",
    ),
    Marker(
        kinds.OPENING,
        "[Automated message] The build has ended.",
        r"(?i:\[(?:system|automat(?:ed|ic)) (?:message|notice|note|reminder)[\]:][^?\n]*$)",
    ),
    Marker(kinds.PREFACE, "Token usage: 5/200", r"\s*Token usage: [\d,]+ ?/ ?\d.*(?:\n.+)*+"),
    Marker(kinds.PREFACE, "You have 500 tokens left.", r"\s*You have [\d,]+ tokens left.*(?:\n.+)*+"),
    Marker(kinds.SETTING, "<env>", r"<(?:env\b|environment\w*|workspace_\w+)"),
    Marker(
        kinds.NOISE,
        "<system_warning>Token usage: 5/200; 195 remaining</system_warning>",
        r"(?i:(?:<[\w:-]{0,40}(?:token|budget|context)[\w-]{0,40}>)?(?=[^\d<]{0,40}\d)(?:[\W\d]|tokens?|usage"
        r"|you have|left|remaining|used|budget|context|window|total|usd|of|in|this|k\b){1,200}?"
        r"(?:</[\w:-]{1,80}>\s*)?$)",
    ),
    Marker(
        kinds.MAY_BE_TYPED,
        "<project_instructions>",
        r"<(?!system[-_]reminder)(?:[\w-]{1,40}[-_](?:instructions?|reminders?|notes?|memory)|reminder|system"
        r"|notice|user_info)[ >]",
    ),
    Marker(
        kinds.MAY_BE_TYPED, "[System note] Use tabs.", r"(?:\[(?i:system|automat)|Token usage|You have \d)"
    ),
    Marker(
        kinds.REPORT,
        "<task-notification>",
        r"<(?:task|(?:sub)?agent|teammate|worker|bash|shell|job|background)[\w-]{0,20}[-_]notification",
    ),
    Marker(
        kinds.RULES,
        "Instructions from: /shop/AGENTS.md",
        r"\b(?-i:AGENTS?|CLAUDE|GEMINI|QWEN)(?:\.\w{1,20})?\.md\b|rules?[/\\]|\.\w{1,20}rules\b"
        r"|instructions(?:\.md\b| from:)",
    ),
    Marker(
        kinds.GOAL,
        '<thread_context source="goal">',
        r"^<[^<>]{0,300}(?<![a-z])(?:goal|objective)|<(?:goal|objective)>"
        r"|\b(?:active|new|current|session|thread) (?:goal|objective)\b"
        r"|\bgoal(?::| (?:is|was|has been|set|cleared)\b)|目标[:：已]",
    ),
    Marker(
        kinds.MODE,
        "Plan mode is active.",
        r"(?<![a-z])(?:mode|modo|read-only)(?![a-z])|modus\b|режим|模式|モード|모드",
    ),
    Marker(kinds.RECEIPT, "ok", r"(?i:ok|done|success)\.?"),
    Marker(kinds.FOLDER, "Working directory: /a", r"^[ \t*-]*(?:(?:Primary|Current) w|W)orking directory:"),
    Marker(kinds.REFUSAL, "exec command rejected by user", r"[\w ]{0,20}(?:rejected|aborted) by user"),
    Marker(kinds.REASON, "with the following feedback: Use tabs.", "following (?:feedback|message)"),
    Marker(kinds.REASON, "rejected with reason: Use tabs.", "with reason"),
    Marker(kinds.AFTERWORD, "</system-reminder>", "</system[-_]reminder"),
    Marker(kinds.NO_ANSWER, "User skipped", "(?:The u|U)ser (?:did not answer|skipped|declined to answer)"),
    Marker(
        kinds.EXIT_CODE,
        "Process exited with code 1",
        r"\[?(?:the )?(?:process |command )?(?:exited with|(?:finished|completed|failed) with exit|exit)"
        r"[ _]?code[:=]? ?",
    ),
    Marker(kinds.COMMAND_HEADER, "Exit code 1\n", r"Exit code:? -?\d+(?:\n|$)"),
    Marker(
        kinds.COMMAND_FOOTER, "Command exited with code 1", r"(?:Command exited with c|Exit [Cc])ode:? -?\d+"
    ),
    Marker(kinds.COMMAND_FOOTER, "(no output)", r"\((?:no output|no content|empty)\)"),
    Marker(
        kinds.STOPPED,
        "Command timed out after 2m 0s",
        r"(?:(?:the|your|last|bash|shell|tool) ){0,3}(?:command|process|execution|script|tool|call|operation)"
        r"(?: execution)?(?: ['\"`<].{0,500}['\"`>])? (?:(?:was|has|been|automatically|forcibly) ){0,3}"
        r"(?:timed[ -]out|timeout\b(?![:=])|killed|terminated|aborted|interrupted|cancell?ed"
        r"|exceeded .{0,40}(?:time|\ds\b|seconds)|did not (?:finish|complete))"
        r"(?!.{0,80}(?:background|success|normally|gracefully|code:? 0))",
    ),
    Marker(
        kinds.STOPPED,
        "Killed",
        r"(?:killed|terminated|aborted|interrupted|cancell?ed|timed out|timeout|\^C)"
        r"(?:(?:: \d+)?\W{0,3}$| (?:after|by|due to) |: bash)",
    ),
    Marker(
        kinds.STOPPED, "User aborted the command", r"(?:the )?user (?:aborted|interrupted|cancell?ed) the "
    ),
    Marker(
        kinds.STOPPED,
        "命令执行超时",
        r"(?:错误[:：] ?)?(?:命令|进程|执行){1,2}已?被?(?:用户)?(?:超时|终止|中断|中止|取消)",
    ),
    Marker(
        kinds.FAILURE,
        "Could not open cart.py",
        r"error\b|failed\b|fatal:|could not|couldn't|cannot\b|unable to|invalid\b|permission denied"
        r"|no (?:replacement|match|such file|changes)|tool (?:call |execution )?(?:failed|error|was not"
        r" approved)|an error occurred|(?:file|string|text) not found|old_?\w+ (?:was )?not found"
        r"|(?:edit|write|patch|replace\w*|update) (?:failed|rejected)|(?-i:\w*(?:Error|Exception)):"
        r"|错误|失败",
    ),
    Marker(kinds.ERROR, "TimeoutError: no answer", r"\w*Error\b[: ]"),
    Marker(kinds.WORK_NOTICE, "<task-notification>", "notification"),
    Marker(
        kinds.STILL_RUNNING,
        "status: running",
        r"""(?:status|state)["'>:= ]+(?:running|pending|in_progress|queued|waiting)"""
        r"|(?:still|is|process|script) running|timed[ _]out(?!\W+false)|not_ready",
    ),
    Marker(
        kinds.UNCHANGED,
        "File unchanged since last read.",
        r"(?:unchanged|not (?:been )?(?:changed|modified)|n't changed|no changes?)"
        r" since (?:\w+ ){0,3}(?:read|view|fetch|call)"
        r"|(?:same as|identical to|refer to|see) (?:\w+ )?(?:earlier|previous|last)"
        r" (?:\w+ )?(?:tool_)?(?:read|result|output)"
        r"|already (?:been )?read (?:\w+ ){0,3}(?:earlier|above|in this)"
        r"|^\W{0,3}(?:(?:status|file|content)\W{1,4})?(?:unchanged|(?:304 )?not[ _]modified)"
        r"(?:\W{1,4}true)?\W{0,3}$",
    ),
    Marker(
        kinds.SAME_PICTURE,
        "Screen unchanged since the last capture",
        rf"\b{_PICTURE}[^.\n]{{0,30}}?{_SAME}|{_SAME}[^.\n]{{0,30}}?\b{_PICTURE}\b"
        r"|\bno (?:visual|visible) (?:change|difference)"
        r"|(?:屏幕|截图|截屏|画面|页面|图片|图像)[^。\n]{0,15}?(?:(?:未|没有?|无)[^。\n]{0,4}?(?:变|改)|不变|相同|一致|一样)",
    ),
)
_UNKNOWN_OWNER = (
    Marker(kinds.REFUSAL, "User rejected the "),
    Marker(kinds.STOCK_REASON, "User rejected the"),
    Marker(kinds.NO_ANSWER, "(The user did not provide"),
    Marker(kinds.OUTPUT_HEADER, "TOOL RESPONSE:"),
    Marker(kinds.OUTPUT_HEADER, "[TOOL_RESULTS]", r"\[TOOL_RESULTS?\]"),
)
_AUTOGEN = (
    Marker(kinds.OUTPUT_HEADER, "exitcode: 0 (execution succeeded)", r"(?=exitcode: -?\d+ \(execution)"),
    Marker(kinds.OUTPUT_HEADER, "The script ran, then exited", "(?=The script ran(?:, then| but))"),
)
# These two editors wrap a request in the same way.
_COPILOT_CHAT_AND_CURSOR = (
    Marker(kinds.TAG, "<editorContext>", "editorContext|reminderInstructions|additional_data|user_info"),
    Marker(kinds.NOISE, "<editorContext>", "<(?:editorContext|additional_data)>"),
    Marker(
        kinds.REQUEST,
        "<context>Monday</context>\n<userRequest>Fix it.</userRequest>",
        r"(?>(?:<(?:context|attachments|rules|project_layout)>.*)?<(?P<query>userRequest|user_query)>)"
        r"(.*)</(?P=query)>",
    ),
)
_OPENHANDS = (
    Marker(kinds.TAG, "<EXTRA_INFO>", "EXTRA_INFO"),
    Marker(kinds.REFUSAL, "Action rejected: "),
    Marker(kinds.REASON, "Action rejected: Use tabs.", "^Action rejected"),
    Marker(kinds.OUTPUT_HEADER, "EXECUTION RESULT of [bash]:", r"EXECUTION RESULT of \[([^\]\n]{1,80})\]:"),
    Marker(
        kinds.COMMAND_FOOTER,
        "[Command finished with exit code 0]",
        r"\[(?:The command completed|Command finished|Current working directory|Python interpreter).*\]",
    ),
    Marker(
        kinds.STOPPED, "[The command has no new output after 30 seconds.", "The command has no new output"
    ),
)
_SMOLAGENTS = (
    Marker(kinds.NOISE, "Now proceed and carry out this plan."),
    Marker(
        kinds.OPENING, "Now proceed and carry out this plan.", r"Now proceed and carry out this plan\.\s*$"
    ),
    Marker(kinds.CLOSING_NOTE, "\nNew task:\n"),
    Marker(kinds.OUTPUT_HEADER, "Observation:\nExecution logs:", r"Observation:(?=\nExecution logs:)"),
    Marker(kinds.OUTPUT_HEADER, "Call id: 1\nError:", r"Call id: \S{1,200}\n(?:Observation:|(?=Error:))"),
)
_SWE_AGENT = (
    Marker(kinds.OUTPUT_HEADER, "OBSERVATION:\n", r"OBSERVATION:(?=\r?\n)"),
    Marker(
        kinds.OUTPUT_ENDING, "(Current directory: /a)\nbash-$", r"\(Current directory: [^\n]*\)\s*bash-\$"
    ),
    Marker(kinds.OUTPUT_ENDING, "completely different approach."),
    Marker(kinds.COMMAND_HEADER, "OBSERVATION:\n"),
    Marker(kinds.COMMAND_FOOTER, "(Open file: n/a)", r"\((?:Open file|Current directory): .*\)|bash-\$"),
    Marker(kinds.COMMAND_FOOTER, "Your command ran successfully and did not produce any output."),
    Marker(kinds.FAILURE, "Your proposed edit has introduced"),
    Marker(
        kinds.OUTPUT_HEADER,
        "Your command ran successfully and did not produce any output.",
        "(?=Your command ran successfully and did not)",
    ),
)
_TERMINUS = (
    Marker(kinds.OPENING, "Previous response had warnings:"),
    Marker(kinds.OPENING, "Previous response had parsing errors:"),
    Marker(
        kinds.NOISE, "Previous response had warnings:", "Previous response had (?:warnings|parsing errors):"
    ),
    Marker(kinds.OUTPUT_HEADER, "New Terminal Output:"),
    Marker(kinds.OUTPUT_HEADER, "Current Terminal Screen:"),
)
_CREWAI = (
    Marker(kinds.OPENING, "Analyze the tool result. If requirements"),
    Marker(kinds.NOISE, "Analyze the tool result. If requirements"),
)
_COPILOT = Subscription("GitHub Copilot", lambda login: f".{login.host}".endswith(".githubcopilot.com"))

CLIENTS = (
    Client("any client", _ANY_CLIENT),
    Client("an unknown client", _UNKNOWN_OWNER),
    Client("AutoGen", _AUTOGEN),
    Client("Copilot Chat and Cursor", _COPILOT_CHAT_AND_CURSOR),
    Client("CrewAI", _CREWAI),
    Client("GitHub Copilot", subscription=_COPILOT),
    Client("LangChain", (Marker(kinds.OPENING, "Here is a summary of the conversation to date:"),)),
    Client("OpenHands", _OPENHANDS),
    Client("Pydantic AI", (Marker(kinds.REFUSAL, "The tool call was denied"),)),
    Client("smolagents", _SMOLAGENTS),
    Client("SWE-agent", _SWE_AGENT),
    Client("Terminus", _TERMINUS),
)
