"""Judging a summarizer's answer. No heading and no language is demanded."""

from __future__ import annotations

import re

from backfold.clients.calls import parsed, written_calls
from backfold.providers.replies import stop_of
from backfold.summarizers import prompts
from backfold.summarizers.request import SummaryError
from backfold.text import Count, regex

_THINKING = r"(?:\w+:)?(?:think|thinking|thought|reasoning|analysis)"
_THOUGHT_ENDS = rf"(?:</{_THINKING}>|\[/THINK\]|◁/think▷)"
_PREAMBLE = regex(
    rf"\A\s*(?:<({_THINKING})>(?:.*?</\1>|.*?{_THOUGHT_ENDS}|.*)\s*){{1,5}}",
    re.DOTALL,
)
# Some chat templates open the reasoning themselves. A tag in the middle of a sentence is only mentioned.
_LONE_END = regex(
    rf"(?m)(?:^|(?<=[.!?。！？])) ?{_THOUGHT_ENDS}|(?<!`){_THOUGHT_ENDS}(?=[ \t]*(?:$|<summary>))"
)
_OPENED = regex(r"(?im)(?:^|(?<=[:：.。]))[ \t]*<summary>")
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

# An answer is no summary if each of its sentences is one of these. Each is matched without its punctuation.
_ASSENT = (
    r"ok(?:ay)?|sure(?: thing)?|yes|no|alright|all right|certainly|of course|absolutely|understood|noted"
    r"|got it|acknowledged|will do|no problem|sounds good|great|perfect|thanks|thank you|hello|hi"
    r"|sorry|here you go"
    r"|i (?:understand|see)|you[’']re welcome|(?:i[’']d be |i[’']m )?(?:happy|glad|ready) to help|i can help"
    r"|好的?|嗯+|是的|收到|明白了?|我明白了|了解|知道了|没问题|当然(?:可以)?|可以|谢谢|你好|您好|抱歉"
)
_BLANK = (
    r"n/?a|none|null|nil|undefined|tbd|todo|empty|object object|nothing(?: to (?:summari[sz]e|report))?"
    r"|no (?:summary|content|response|output)(?: \w+)?|(?:your )?summary (?:goes )?here|暂?无(?:内容)?|没有"
)
_LEAD_IN = (
    r"(?:here(?:[’']s| is| are)|below is|the following is|this is) (?:\S+ ){0,4}(?:summary|recap|points)"
    r"(?: (?:of|for|you|as|so|in)(?: \S+){1,7})?|(?:the )?summary (?:is )?(?:as follows|follows|below)"
    r"|(?:以下|下面|这)是.{0,20}(?:总结|摘要|概要)|.{0,10}(?:总结|摘要)如下"
)
_ASKS = (
    r"(?:(?:please|kindly|just|(?:could|can|would) you) ){1,2}(?:provide|share|paste|send|give|include)\b"
    r".{0,60}\b(?:conversation|transcript|text|content|messages|history)\b.*"
    r"|(?:it (?:seems|looks|appears) (?:like |that )?)?(?:you (?:have ?n[o’']t|did ?n[o’']t|forgot)"
    r"|there(?: is|[’']s) no|i (?:don[’']t|do not) (?:have|see))\b.{0,40}\b(?:conversation|transcript)\b.*"
    r"|(?:what|which|how) (?:\w+ ){0,2}(?:would you like|do you want|can i|should i)\b.*"
    r"|(?:is there )?anything else.*|(?:would you like|do you want) me to .*|once you .*"
    r"|请[你您]?(?:提供|发送|粘贴|把|将).{0,30}(?:对话|内容|文本|记录).*|[你您].{0,6}没有?(?:提供|附上).*"
    r"|(?:请问)?(?:[你您](?:需要|希望|想让)我|还?有什么(?:我)?可以帮).*"
)
_NEXT_STEP = (
    r"(?:(?:now|next|first|then|so|and)\W+){0,3}(?:let(?: me|[’']s| us)|i(?:[’']ll| will)(?! not)"
    r"|i(?:[’']m| am) (?:now )?(?:going|about) to|i (?:now )?(?:need to|should)) .*"
    r"|(?:(?:现在|接下来|下面|首先|然后)，?)?(?:让我|我(?:现在|先|接下来)?(?:将|来|需要|会|要|去)).*"
)
_FILLER = rf"(?i)(?:(?:{_ASSENT})(?:\W+|$)){{0,4}}(?:{_BLANK}|{_LEAD_IN}|{_ASKS}|{_NEXT_STEP})?"
_HEADING = r"(?m)^[ \t]*+(?:#{1,6} (?:[^\s:：]{1,20}+(?: |$)){1,4}$|[-\d. ]{0,6}\*\*[^\n*:：]{1,24}\*\*$)"
_LABEL = r"(?:[^\s:：]{1,20} ){0,3}[^\s:：]{1,20}"
_CALL = r"(?s)(?:<tool_call>|<function[=_]|<invoke |Action: \S+\s+Action Input:).*"

_PAGE = r"(?i)<!doctype html|<(?:html|head|body)\b[^<>]{0,300}>\s*<|<h1>[45]\d\d "
_ERROR_FIELDS = (
    r"(?i)errors?|error_?\w+|message|msg|details?|code|status\w*|type|object|param"
    r"|request_?id|success"
)
_ERROR = (
    r"(?i)\W{0,3}(?:(?:api|http|server|provider|\w+\.\w+:) )?[\w.]{0,60}(?:error|exception)"
    r"(?: code)?(?: \d+)?(?:[:：\]]|$)|(?:请求|调用|系统|网络|发生)?(?:错误|失败|异常)(?:[:：]|$)"
)
_OUTAGE = (
    r"rate.?limit|too many requests|quota|overloaded|bad gateway|gateway time|service (?:\w+ )?unavailable"
    r"|internal (?:server )?error|(?:request|connection|read) (?:timed? ?out|failed|refused|reset|error)"
    r"|unauthori[sz]ed|forbidden|api key|context (?:length|window)|try again|error (?:has )?occurred"
    r"|had an error"
    r"|something went wrong|upstream|credit balance|(?:prompt|input) is too long|usage limit"
    r"|(?:code|status|http|error)\W{1,3}[45]\d\d\b"
    r"|请求(?:超时|失败|过于频繁)|服务器?(?:繁忙|不可用|内部错误)|稍后[再重]试|余额不足|限流"
)
_BARE_OUTAGE = (
    rf"(?i)\W*(?:(?:http\S*|[45]\d\d|an?|the|your?|invalid|model|server|is|exceeded|current)\W+){{0,4}}"
    rf"(?:{_OUTAGE})"
    r"(?: exceeded| reached| hit| is too low| while| connect|[.,:!，。(\n]|$)"
)
# A summary that quotes an error also tells what came of it.
_TELLS = (
    r"(?i)\b(?:agent|user|fixed|mended|solved|resolved|added|found|caused?|traced|came|because|changed|removed"
    r"|tests?|so|still|next|is thrown|handl\w+)\b|修复|解决|原因|发现|用户|添加|测试"
)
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
    text = _unwrapped(_without_reasoning(answer or "")).strip()
    if not re.search(r"\w", text):
        raise SummaryError("empty")
    if re.match(_REFUSAL, text[:500]):
        raise SummaryError("refused")
    if _loops(text[:20_000]) or _loops(text[-800:]):
        raise SummaryError("looping")
    if len(text) > most * 40 or count(text) > most:
        raise SummaryError("oversized")
    if _is_error(text):
        raise SummaryError("error", "the summarizer answered with an error message, not a summary")
    if _says_nothing(text) or _echoes(text):
        raise SummaryError("empty", "the summarizer's answer says nothing about the conversation")
    return text


def goes_on_working(answer: str) -> bool:
    """Whether a model that was asked in the agent's own role took the next step, and wrote no summary."""
    answer = _without_reasoning(answer)
    return "</summary>" not in answer.lower() and bool(
        re.match(INTENT, answer[:200]) or any(call.sure for call in written_calls(answer))
    )


def _without_reasoning(text: str) -> str:
    if (rest := _PREAMBLE.sub("", text)) != text or not (end := _LONE_END.search(text)):
        return rest
    after = text[end.end() :]
    # The summary itself may show such a tag.
    is_shown = "<summary>" in text[: end.start()] and "</summary>" in after and "<summary>" not in after
    return text if is_shown or re.search(rf"<{_THINKING}>", text[: end.start()]) else after


def _is_error(text: str) -> bool:
    """Whether a gateway or a function has put its error where the answer should be."""
    text = text.removeprefix("```json").removeprefix("```html").removeprefix("data:").strip("` \n")
    found = parsed(text)
    if isinstance(found := found[0] if isinstance(found, list) and found else found, dict):
        return isinstance(found.get("error"), dict) or (
            all(re.fullmatch(_ERROR_FIELDS, key) for key in found)
            and any(re.fullmatch(r"(?i)error\w*|detail|\w*code", key) for key in found)
        )
    if re.match(_PAGE, text) or text.startswith("Traceback (most recent call last):\n"):
        return True
    if len(text) > 1000 or re.search(_TELLS, text):
        return False
    if re.match(_ERROR, text):
        return bool(re.search(f"(?i){_OUTAGE}", text)) or len(text) < 60
    return bool(re.match(_BARE_OUTAGE, text))


def _says_nothing(text: str) -> bool:
    """Whether an answer has only headings, courtesies, questions and plans."""
    if len(text := re.sub(_CALL, "", text)) > 2000:
        return False
    sentences = re.split(r"\n|(?<=[.!?]) |[。！？]", re.sub(_HEADING, "", text))
    return all(map(_is_filler, sentences))


def _is_filler(sentence: str) -> bool:
    """What follows a colon counts by itself, since "Let me sum up:" may lead to the facts."""

    def bare(words: str) -> str:
        return re.sub(r"^[\W_]*(?:\d[.)]\W*)?|[\W_]{1,20}$", "", words)

    lead, *rest = re.split(r"[:：](?![/\\\d])", sentence, maxsplit=1)
    if rest and re.fullmatch(_LABEL, bare(lead)) and re.fullmatch(f"(?i)(?:{_BLANK})?", bare(rest[0])):
        return True
    return all(re.fullmatch(_FILLER, bare(words)) for words in (lead, *rest))


def _echoes(text: str) -> bool:
    """Whether most of an answer is our own instructions."""

    def phrases(text: str) -> set[tuple[str, ...]]:
        words = re.findall(r"[^\W\d]+", text.lower())
        return set(zip(words, words[1:], words[2:], strict=False))

    said = phrases(text[:20_000])
    return len(said) > 2 and len(said & phrases(prompts.wording())) > 0.7 * len(said)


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
