"""Answers that are no summary, and short or odd ones that are."""

import pytest

from backfold import Policy
from backfold.summarizers import prompts
from backfold.summarizers.answers import accepted
from backfold.summarizers.request import SummaryError
from backfold.transcript.counting import estimate

SAY_NOTHING = [
    "ok",
    "<summary>OK, got it!</summary>",
    "N/A",
    "好的，收到。",
    "Sure! Here is the summary:",
    "Certainly, here's a concise summary of the conversation so far.",
    "好的，以下是对话的总结：",
    "## Done\n\n## Findings\n\n## Pending\n",
    "**Goal:**\n**Done:** none\n1. Next step:",
    "## 已完成\n## 发现\n待办：无",
    "Please provide the conversation you would like me to summarize.",
    "It looks like you haven't included the transcript. Could you paste the text?",
    "请提供需要总结的对话内容。",
    "I'll now read the next file.",
    'Let me check cart.py:\n<tool_call>{"name": "read", "arguments": {"path": "cart.py"}}</tool_call>',
    "接下来我将读取下一个文件。",
    prompts.instructions(Policy(), None, 300, merge=False),
    prompts.instructions(Policy(), None, 300, merge=True)[:90],
]
ERRORS = [
    "Error: rate limit exceeded",
    "openai.RateLimitError: Error code: 429 - {'error': {'message': 'Slow down, and wait a minute.'}}",
    "502 Bad Gateway",
    "An error occurred. Please try again later.",
    "错误：请求超时",
    "服务器繁忙，请稍后再试。",
    '{"error": {"message": "overloaded"}}',
    '[{"error": {"code": 503}}]',
    '{"detail": "Not Found"}',
    "<html><body><h1>502 Bad Gateway</h1></body></html>",
    "<!DOCTYPE html>\n<title>Just a moment</title>",
    'Traceback (most recent call last):\n  File "a.py", line 1\nKeyError: 0',
]
SUMMARIES = [
    "summary",
    "S1",
    "摘要",
    "Fixed the parser.",
    "Error handling was added.",
    "Error: rate limit exceeded came from the retry loop, which never sleeps.",
    "Rate limit is 60 calls a minute, set in limits.py.",
    "Rate limiting lives in gate.py.",
    "Failures: KeyError in totals.py",
    "Failures: 502 Bad Gateway from /orders.",
    "Sure! Here is the summary: the retry loop never sleeps.",
    "Let me sum up: the retry loop never sleeps.",
    "The retry loop never sleeps. I'll now read the next file.",
    "Next step: I'll read cart.py.",
    "## Done\n- cart.py",
    "## The retry loop in jobs.py never sleeps",
    "Tests pass: yes",
    "好的，已修复解析器。",
    "错误处理已添加。",
    "<html> lacked a language.",
    '{"done": "the parser", "error": "KeyError in totals.py"}',
    "The parser now drops </think> from replies.",
    "It strips `</think>`\nand goes on.",
]


@pytest.mark.parametrize(
    ("answer", "reason"), [*((one, "empty") for one in SAY_NOTHING), *((one, "error") for one in ERRORS)]
)
def test_what_is_no_summary_is_a_failure(answer, reason):
    with pytest.raises(SummaryError) as raised:
        accepted(answer, 1000, estimate)
    assert raised.value.reason == reason


@pytest.mark.parametrize("answer", SUMMARIES)
def test_a_summary_may_be_short_or_quote_an_error(answer):
    assert accepted(answer, 1000, estimate) == answer


@pytest.mark.parametrize(
    "answer",
    [
        "The format is: <summary> first. Perhaps.\n</think>\n\n<summary>It read a.py.</summary>",
        "Hm, what happened?</think>It read a.py.",
        "先想一想\n</seed:think>\nIt read a.py.",
        "<think>Hm.</thinking>It read a.py.",
    ],
)
def test_reasoning_is_no_part_of_the_summary(answer):
    assert accepted(answer, 1000, estimate) == "It read a.py."


@pytest.mark.parametrize(
    "answer",
    [
        "502 Bad Gateway\nnginx/1.18.0",
        "You exceeded your current quota, please check your plan and billing details.",
        "Your credit balance is too low to access the Anthropic API.",
        "Prompt is too long",
    ],
)
def test_a_providers_error_in_plain_words_is_no_summary(answer):
    with pytest.raises(SummaryError, match="error message"):
        accepted(answer, 1000, estimate)
