"""The wrappers in which text-only agents send a tool's output in the user's role."""

from __future__ import annotations

import re

from msgspec import Struct

_TAGS = (
    r"(?:tool|function|command|execution|action)[_-]?(?:use_|call_)?(?:response|result|output|error)s?"
    r"|observation"
)
_ELEMENT = rf"(?im)^[ \t]*<({_TAGS})(?: [^<>\n]{{0,300}})?>\n?"
# No person opens a message like this. The tool's name is the first group that matches.
_HEADER = (
    r"\s*(?:\[([\w.-]{1,80})(?: (?s:.{0,2000}?))?\] Result:"  # Cline, Roo
    r"|EXECUTION RESULT of \[([^\]\n]{1,80})\]:"  # OpenHands
    r"|OBSERVATION:(?=\r?\n)|Observation:(?=\nExecution logs:)"  # SWE-agent, smolagents
    r"|Call id: \S{1,200}\n(?:Observation:|(?=Error:))"
    r"|TOOL RESPONSE:|\[TOOL_RESULTS?\]|New Terminal Output:|Current Terminal Screen:"
    r"|(?=exitcode: -?\d+ \(execution|The script ran(?:, then| but))"  # AutoGen
    r"|(?=Your command ran successfully and did not|The last command <command>|\[Tool output was cleared)"
    r")\s*"
)
_RETURN_CODE = r"\s*(?:<exception>|<returncode>-?\d+</returncode>)"  # mini-swe-agent
_PROMPT = r"(?:\(Current directory: [^\n]*\)\s*bash-\$|completely different approach\.)\s*$"
# A person might write these too, so they count only after a call.
_LABEL = (
    r"(?i)\s*(?:observation(?: \d+)?"
    r"|(?:tool|function|command|execution|code|shell) (?:output|result|response)s?"
    r"(?: (?:of|for|from) [^:\n]{1,80}| ?[(\[][^:\n]{1,80})?|观察(?:结果)?|工具(?:结果|输出|返回))[:：]\s*"
)
# Home-made wrappers. People write some of these too, so they need more evidence than a label does.
_OUTCOME = r"results?|outputs?|response|returned|observation|std(?:out|err)|(?:exit|return)[ _]?code"
_FRAME = (
    rf"(?i)\s*(?:[^\w\n]{{0,4}}(?:[\w.()'`-]{{1,40}}[ _]){{0,3}}(?:{_OUTCOME})"
    r"(?: (?:of|for|from) [^:\n]{1,80}| ?[(\[][^:\n]{1,80}| \d+)?(?:[:：\]]|[*=# -]{0,9}\n|>>)"
    rf'|\{{(?s:.{{0,300}}?)"(?:{_OUTCOME})": ?)'
)
_OF_A_MACHINE = r"(?i)tool|function|command|observation|stdout|(?:exit|return)[ _]?code|result (?:of|from)"
_SENTENCE = r"(?i)\b(?:i|my|the|this|that|here|it|same|still|now|got|get|expected|wrong|your)\b"
_WHOLE_ELEMENT = (
    r"(?is)\s*<(?![\w-]{0,40}(?:user|human|message|msg|request|query|question|input|task|answer|feedback))"
    r"([\w-]{1,40})(?: [^<>\n]{0,300})?>.*</\1>\s*$"
)


class Wrapped(Struct, frozen=True):
    """Where an observation stands in a text."""

    start: int  # of its wrapper
    body: tuple[int, int]
    end: int
    tool: str = ""
    sure: bool = True
    goes_on: bool = False  # in the message's next text


def framed(text: str, *, after_call: bool = True) -> bool:
    """Whether a text opens as outputs do. With no call before it, the opening must name a machine."""
    if frame := re.match(_FRAME, text):
        if re.search(_SENTENCE, re.split(r'(?i) (?:of|for|from) |[("]', frame[0])[0]):
            return False
        return after_call or bool(re.search(_OF_A_MACHINE, frame[0]))
    return after_call and bool(re.match(_WHOLE_ELEMENT, text))


def after_action(text: str) -> Wrapped | None:
    """The output that CrewAI and its kin append to the model's own turn."""
    action = text.find("\nAction Input:")
    label = re.compile(r"\nObservation: ?").search(text, action) if action >= 0 else None
    # A turn that goes on after it is a whole scratchpad, which holds the model's conclusions too.
    if not label or re.compile(r"\n(?:Thought|Final Answer):").search(text, label.end()):
        return None
    return Wrapped(label.start(), (label.end(), len(text)), len(text))


def wrapped(text: str, *, after_call: bool) -> Wrapped | None:
    """An output may hold its own wrapper's closing tag, so only the last one counts."""
    length = len(text)
    if header := re.match(_HEADER, text):
        tool = header[1] or header[2] or ""
        return Wrapped(0, (header.end(), length), length, tool, goes_on=header.end() == length)
    if re.match(_RETURN_CODE, text):
        closers = ((text.rfind(tag), tag) for tag in ("</output>", "</output_tail>"))
        end = max((at + len(tag) for at, tag in closers if at >= 0), default=length)
        return Wrapped(0, (0, end), end)
    label = re.match(_LABEL, text)
    opened = None if label else re.search(_ELEMENT, text[:4000])
    if opened and (after_call or not text[: opened.start()].strip()):
        closed = text.rfind(closer := f"</{opened[1]}>", opened.end())
        if closed < 0:
            return Wrapped(opened.start(), (opened.end(), length), length, goes_on=True)
        body = opened.end(), max(closed - (text[closed - 1] == "\n"), opened.end())
        name = re.search(r"""\b(?:name|tool)=["']([\w.-]{1,80})""", opened[0])
        return Wrapped(opened.start(), body, closed + len(closer), name[1] if name else "")
    if label:
        return Wrapped(0, (label.end(), length), length, sure=after_call, goes_on=label.end() == length)
    return Wrapped(0, (0, length), length) if re.search(_PROMPT, text[-400:]) else None
