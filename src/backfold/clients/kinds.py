"""The kinds of marker: the things that a client can say with a fixed piece of text.

A client lists its markers, each with one of these kinds. `markers.pattern` joins all markers of one kind into
one regular expression, inside the kind's frame. Where a kind has a value, that is the marker's last group.
"""

from __future__ import annotations

import re
from collections.abc import Iterable

from msgspec import Struct


class MarkerKind(Struct, frozen=True, eq=False):
    frame: str = "%s"  # a regular expression, in which %s stands for any of the markers

    def compiled(self, patterns: Iterable[str]) -> re.Pattern[str]:
        return re.compile(self.frame.replace("%s", f"(?:{'|'.join(patterns) or '(?!)'})"))


_IN_REMINDER = r"\s*+(?:<system[-_](?:reminder|warning)>\s*+)?%s"

# Text that a client adds in the user's role. `markers.py` reads these.
TAG = MarkerKind(r"[ \t]*<(%s)(?: [^<>\n]{0,300})?>")  # the name of an element that holds such text
OPENING = MarkerKind(r"\s*%s")  # the start of a text that is the client's as a whole
PREFACE = MarkerKind()  # all the client's part of a text, after which the user's words may follow
REQUEST = MarkerKind(r"(?s)\s*%s\s*$")  # a wrapper around the user's request, which is the value
COMMAND_NAME = MarkerKind("(?s)%s")  # a block whose value is a slash command
COMMAND_WORDS = MarkerKind("(?s)%s")  # a block whose value is what was typed after that command
COMMAND_OUTPUT = MarkerKind()  # the output of a slash command that asks nothing of the model
QUOTED_FILE = MarkerKind()  # the start of a block that shows a file
ATTACHES = MarkerKind(_IN_REMINDER)  # the start of a block whose value is a file that the user has attached
FILES_FOLLOW = MarkerKind("(?m)^%s")  # a line after which the rest of the message may be files, with no block
QUOTES_NOTHING = MarkerKind()  # the start of a block that never holds text from a file or a tool
SETTING = MarkerKind(r"\s*(%s)")  # the start of a block of which only the newest holds
PARTIAL_SETTING = MarkerKind()  # the same, where a newer block may give only the elements that changed
SNAPSHOT = MarkerKind()  # the start of a description of the environment that comes with every output
FOLDER = MarkerKind(r"(?m)%s ?((?:/|~|[A-Za-z]:[\\/])[^\n<)]{1,500})")  # the label of the working folder
RUN_ID = MarkerKind()  # the part of a request's user field that differs in each run
ASKS_SUMMARY = MarkerKind(r"\s*%s")  # the start of the text with which a client asks for its own summary
SUMMARY = MarkerKind(r"\s*%s")  # the start of the text in which it then sends that summary
# A fold drops noise and files a report. Any other block is a notice, which `memory/notices.py` keeps.
NOISE = MarkerKind(_IN_REMINDER)  # the start of a block that says nothing that lasts
REPORT = MarkerKind(_IN_REMINDER)  # the start of a block in which another agent or background work reports
MAY_BE_TYPED = MarkerKind(r"\s*%s")  # the start of a block that a person might have written just so
RULES = MarkerKind("(?i)%s")  # in a block's first line, shows that it holds a folder's rules
GOAL = MarkerKind("(?i)%s")  # in a block's opening, shows that it sets or ends a goal
MODE = MarkerKind("(?i)%s")  # the same for a mode
# Stored keys depend on these two, so a new marker of either kind makes old conversations look edited.
REGENERATED = MarkerKind()  # the start of a text that the client writes anew when it resumes
COLLAPSED = MarkerKind()  # a note in an old result that the client has cut down

# How a client passes on the user's replies. `replies.py` reads these.
REFUSAL = MarkerKind(r"(?:Error: |<tool_use_error>|Tool execution failed: )?%s")  # the start of a result
REASON = MarkerKind("(?s)%s:(.*)")  # the label of what the user typed with a refusal
STOCK_REASON = MarkerKind()  # the start of a reason that the client wrote itself
# The label of what the user typed while the agent worked.
MID_TURN = MarkerKind(r"(?s)\s*(?:<system[-_]reminder[^<>]{0,80}>\s*)?%s(?::|(?=<))(.*)")
MID_TURN_JSON = MarkerKind()  # the start of an object that has such words in its field "feedback"
CLOSING_NOTE = MarkerKind()  # what stands before such words at the end of an output
AFTERWORD = MarkerKind()  # what the client writes after the user's words
USER_ELEMENT = MarkerKind(r"(?s)<(%s)>(.*)</\1>")  # the name of an element that holds only the user's words
ANSWERS = MarkerKind()  # the start of a sentence with "question"="answer" pairs
AFTER_ANSWERS = MarkerKind()  # what follows the last pair
NO_ANSWER = MarkerKind()  # the start of what stands in place of an answer

# A tool's output. `outputs.py` reads these.
OUTPUT_HEADER = MarkerKind(r"\s*%s\s*")  # opens an output in the user's role; its value is the tool's name
OUTPUT_WHOLE = MarkerKind(r"(?s)\s*%s")  # all of such an output, where the wrapper is a part of it
OUTPUT_ENDING = MarkerKind(r"%s\s*$")  # ends such an output
ADDENDUM = MarkerKind(r"(?s)\n%s\s*$")  # all of a block that follows an output and has no tag
RECEIPT = MarkerKind(r"\s*%s\s*$")  # all of an output that only says that the call was carried out
COMMAND_HEADER = MarkerKind()  # all the client's lines before what a command has printed
COMMAND_FOOTER = MarkerKind(r"%s\s*$")  # one whole line of the client's after that, or in its place
SCRIPT_HEADER = MarkerKind()  # all the client's lines before what a script has printed
SCRIPT_ERROR = MarkerKind()  # what stands before the error that ended a script
# The start of a line that says that a command was cut short. An indented one is the command's own.
STOPPED = MarkerKind(r"(?i)(?:[\[(*]{1,3}|<\w{1,30}>)?(?:error: )?%s")
EXIT_CODE = MarkerKind(r"(?im)^%s(-?\d+)")  # the label of a command's exit code
FAILURE = MarkerKind(r"(?i)[^\w#]{0,3}(?:OBSERVATION:\s*)?%s")  # the start of a failed call's output
ERROR = MarkerKind()  # the same, in words with which no person or subagent would start an answer
WORK_NOTICE = MarkerKind("(?i)%s")  # shows that a client's text is about background work
STILL_RUNNING = MarkerKind("(?i)%s")  # says that such work has not ended
AFTER_REPORT = MarkerKind()  # what the client writes after a subagent's report
UNCHANGED = MarkerKind("(?i)%s")  # a result that only points back to an earlier one
SAME_PICTURE = MarkerKind("(?i)%s")  # likewise, in place of a picture

# Tools that cannot be told by their shape, and the texts that go with them.
SCRIPT_TOOL = MarkerKind()  # the whole name of a tool whose script calls the other tools
TASK_FIELD = MarkerKind()  # an argument of any tool that holds the task list, spelled as in `Call.fields`
TASK_LINE = MarkerKind("(?m)^%s")  # a line of a task list, with groups for its id, status and text
PLAN_ACCEPTED = MarkerKind()  # in the result of a tool that shows a plan, says that the user has agreed
PLAN_PROPOSED = MarkerKind("(?s)%s")  # a model's text, whose value is the plan that it proposes
PLAN_FILE = MarkerKind()  # the start of a note whose value is the path of an approved plan
PLAN_HEADING = MarkerKind()  # in a result, the heading of the approved plan
SKILL_TEXT = MarkerKind(r"(?m)\s*%s")  # opens a skill's instructions in the user's role; the value names it
SKILL_RESULT = MarkerKind(r"""\s*<%s name=["']([^"'\n]{1,200})""")  # the element that holds them in a result
SKILL_FOLLOWS = MarkerKind()  # the start of a result that says that they come in the next text
