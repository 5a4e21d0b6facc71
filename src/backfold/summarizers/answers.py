"""Judging a summarizer's answer. No heading and no language is demanded."""

from __future__ import annotations

import re

from backfold.clients.calls import written_calls
from backfold.providers.replies import stop_of
from backfold.summarizers.request import SummaryError
from backfold.text import Count

_PREAMBLE = re.compile(r"\A\s*(?:<(think|thinking|analysis)>.*?(?:</\1>|\Z)\s*)+", re.DOTALL)
_OPENED = re.compile(r"(?im)(?:^|(?<=[:：.。]))[ \t]*<summary>")
_APOLOGY = (
    r"(?:(?:i[’']?m|i am) (?:\w+ )?(?:sorry|afraid)|sorry|i apologi[sz]e|unfortunately|as an? (?:ai|language)"
    r"|thanks?\b|i (?:understand|appreciate))[^.!\n]{0,120}?[.,!]?\s*(?:but |however,? )?"
)
_UNABLE = r"i(?: can[’']?t| can ?not| won[’']t| will not|(?:[’']m| am) (?:unable|not able|not going) to)"
_REFUSAL = (
    rf"(?i)\W*(?:{_APOLOGY}){{0,2}}(?:{_UNABLE} (?:be able to )?"
    r"(?:(?:help|assist)(?: you)?(?: with|[.,!])|comply|summari[sz]e|(?:do|continue) (?:that|this)[.,!]"
    r"|\w+ [^.\n]{0,30}?\b(?:summary|conversation|transcript|(?:this|that|your|such) (?:request|content))\b)"
    r"|i (?:must|have to|need to) (?:respectfully )?(?:decline|refuse)"
    r"|i (?:do not|don[’']t) (?:see (?:any|a) (?:conversation|transcript)|feel comfortable)"
    r"|(?:there is )?no (?:conversation|transcript) (?:was provided|to summari))"
    r"|\W*(?:(?:很|非常)?(?:抱歉|对不起)|作为.{0,12}(?:AI|人工智能|模型))(?:.{0,12}?(?:无法|不能|没法))"
    r"|\W*我(?:无法|不能|没法)(?:为[你您])?(?:帮|协助|总结|回答|.{0,8}(?:请求|对话|摘要))"
    r"|\W*(?:lo siento|(?:je suis )?désolée?|es tut mir leid|申し訳).{0,60}?"
    r"(?:no puedo|ne peux pas|kann.{0,40}nicht|できません)"
)
_SHINGLE = 40
# A sentence that starts like this says what the model is about to do, and not what it found.
INTENT = (
    r"(?i)\W*(?:(?:now|next|first|then|so|also|ok(?:ay)?|finally)\W+)*(?:let(?: me|'s| us)"
    r"|i(?:[’']ll| will|[’']m (?:going|now|\w+ing)| am (?:going|\w+ing)"
    r"| (?:also |just |still )?(?:need|want) to| should)|we need to|(?:update|add|fix|run|check)\w* "
    r"|i (?:now )?(?:have|understand|see) (?:a |the |enough )?(?:\w+ )?(?:understanding|picture|context"
    r"|issue\.)|step \d)|现在|让我|接下来|我将|我来|我需要|首先"
)


def finished(text: str, *stop_reasons: object) -> str:
    """A framework model's text, or a SummaryError if the model stopped early."""
    if (stop := stop_of(*stop_reasons)) != "done":
        raise SummaryError(stop)
    return text


def accepted(answer: object, most: int, count: Count) -> str:
    """The summary in an answer, or a SummaryError."""
    if answer is not None and not isinstance(answer, str):
        raise SummaryError("error", f"the summarizer returned {type(answer).__name__}, not a string")
    text = _PREAMBLE.sub("", answer or "")
    text = _unwrapped(text).strip()
    if not re.search(r"\w", text):
        raise SummaryError("empty")
    if re.match(_REFUSAL, text[:500]):
        raise SummaryError("refused")
    if _loops(text[:20_000]) or _loops(text[-800:]):
        raise SummaryError("looping")
    if len(text) > most * 40 or count(text) > most:
        raise SummaryError("oversized")
    return text


def goes_on_working(answer: str) -> bool:
    """Whether a model that was asked in the agent's own role took the next step, and wrote no summary."""
    return "</summary>" not in answer.lower() and bool(
        re.match(INTENT, answer[:200]) or any(call.sure for call in written_calls(answer))
    )


def _unwrapped(text: str) -> str:
    """What stands inside the tags that were asked for. A summary may also just mention such tags."""
    opened = _OPENED.search(text)
    lead = text[: opened.start()] if opened else ""
    if opened is None or re.search(r"<details[^>]*>\s*$", lead[-200:]):
        return text
    end = text.lower().rfind("</summary>")
    if end < opened.end():
        if not lead.strip() or lead.endswith("\n"):
            raise SummaryError("cut_off")
        return text
    inside, after = text[opened.end() : end], text[end + len("</summary>") :]
    return inside if not lead.strip() or len(after) <= max(len(inside), 40) else text


def _loops(text: str) -> bool:
    """Whether under a fifth of the text is new."""
    places = range(len(text) - _SHINGLE)
    return len(places) > 2 * _SHINGLE and len({text[at : at + _SHINGLE] for at in places}) * 5 < len(places)
