"""Judging a summarizer's answer. No heading and no language is demanded."""

from __future__ import annotations

import re

from backfold.core.text import Count
from backfold.summarizers.request import SummaryError

_PREAMBLE = re.compile(r"\A\s*(?:<(think|thinking|analysis)>.*?(?:</\1>|\Z)\s*)+", re.DOTALL)
_OPENED = re.compile(r"(?im)(?:^|(?<=[:：.。]))[ \t]*<summary>")
_APOLOGY = (
    r"(?:(?:i[’']?m|i am) (?:\w+ )?(?:sorry|afraid)|sorry|i apologi[sz]e|unfortunately|as an? (?:ai|language)"
    r"|thanks?\b|i (?:understand|appreciate))[^.!\n]{0,120}?[.,!]?\s*(?:but |however,? )?"
)
_UNABLE = r"i(?: can[’']?t| can ?not| won[’']t| will not|(?:[’']m| am) (?:unable|not able|not going) to)"
_REFUSAL = re.compile(
    rf"(?i)\W*(?:{_APOLOGY}){{0,2}}(?:{_UNABLE} (?:be able to )?"
    r"(?:help|assist|comply|summari[sz]e|provide|fulfil|do (?:that|this)|continue|process|engage|create"
    r"|produce|generate|write|share|complete (?:this|that|your) request)"
    r"|i (?:must|have to|need to) (?:respectfully )?(?:decline|refuse)"
    r"|i (?:do not|don[’']t) (?:see (?:any|a) (?:conversation|transcript)|feel comfortable)"
    r"|(?:there is )?no (?:conversation|transcript) (?:was provided|to summari))"
    r"|\W*(?:(?:很|非常)?(?:抱歉|对不起)|作为.{0,12}(?:AI|人工智能|模型)|我).{0,12}?(?:无法|不能|没法).{0,8}?"
    r"(?:帮|协助|提供|总结|满足|回答|处理|生成|完成.{0,3}请求)"
    r"|\W*(?:lo siento|(?:je suis )?désolée?|es tut mir leid|申し訳).{0,60}?"
    r"(?:no puedo|ne peux pas|kann.{0,40}nicht|できません)"
)
_SHINGLE = 40


def accepted(answer: object, most: int, count: Count) -> str:
    """The summary in an answer, or a SummaryError."""
    if answer is not None and not isinstance(answer, str):
        raise SummaryError("error", f"the summarizer returned {type(answer).__name__}, not a string")
    text = _PREAMBLE.sub("", answer or "")
    opened, end = _OPENED.search(text), text.lower().rfind("</summary>")
    if opened and end < opened.end():
        raise SummaryError("cut_off")
    text = (text[opened.end() : end] if opened else text).strip()
    if not re.search(r"\w", text):
        raise SummaryError("empty")
    if _REFUSAL.match(text[:500]):
        raise SummaryError("refused")
    if _loops(text[:20_000]) or _loops(text[-800:]):
        raise SummaryError("looping")
    if len(text) > most * 40 or count(text) > most:
        raise SummaryError("oversized")
    return text


def _loops(text: str) -> bool:
    """Whether under a fifth of the text is new."""
    places = range(len(text) - _SHINGLE)
    return len(places) > 2 * _SHINGLE and len({text[at : at + _SHINGLE] for at in places}) * 5 < len(places)
