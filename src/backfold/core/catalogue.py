"""What users are told about events, as (English, Chinese)."""

from __future__ import annotations

from types import MappingProxyType

from backfold.errors import SettingError

LANGUAGES = ("en", "zh")

CATALOGUE = MappingProxyType(
    {
        "started": ("Summarizing the conversation ({before} tokens).", "正在总结对话（{before} tokens）。"),
        "started.soft": (
            "Summarizing the conversation in the background ({before} tokens).",
            "正在后台总结对话（{before} tokens）。",
        ),
        "compressed": (
            "Compressed the conversation from {before} to {after} tokens (summary by {summarizer}).",
            "对话已压缩：从 {before} 降至 {after} tokens（摘要来自 {summarizer}）。",
        ),
        "degraded": (
            "Continuing in light mode, because {cause}. Old tool outputs cleared: {count} "
            "({before} to {after} tokens).",
            "以轻量模式继续，原因：{cause}。"
            "已清除 {count} 条旧的工具输出（从 {before} 降至 {after} tokens）。",
        ),
        "failed": (
            "Compression failed, because {cause}. The history is unchanged ({before} tokens).",
            "压缩失败，原因：{cause}。历史记录保持不变（{before} tokens）。",
        ),
        "failed_but_shortened": (
            "Compression failed, because {cause}. With shortened tool outputs the request is {after} tokens.",
            "压缩失败，原因：{cause}。截短工具输出后，请求为 {after} tokens。",
        ),
        "failed.frozen_zone": (
            "The system text, tools and opening message take {frozen} tokens and leave no room in the "
            "budget of {budget}. Shorten them, lower the output limit or use a larger window.",
            "系统提示、工具和首条消息共占 {frozen} tokens，预算 {budget} 已无剩余空间。"
            "请缩短这些内容、降低输出上限或使用更大的窗口。",
        ),
        "overflow": (
            "The request needs {after} tokens and the budget is {budget}: {cause}. Nothing was lost.",
            "请求需要 {after} tokens，而预算为 {budget}：{cause}。没有丢失任何内容。",
        ),
        "cleared": (
            "Old tool outputs cleared after a pause: {count} ({before} to {after} tokens).",
            "闲置后已清除 {count} 条旧的工具输出（从 {before} 降至 {after} tokens）。",
        ),
        "cleared.bridge": (
            "Old tool outputs cleared until the summary is ready: {count} ({before} to {after} tokens).",
            "摘要完成前，已先清除 {count} 条旧的工具输出（从 {before} 降至 {after} tokens）。",
        ),
        "shortened": (
            "Shortened what was too large to fit ({before} to {after} tokens).",
            "已截短过大的内容（从 {before} 降至 {after} tokens）。",
        ),
        "stripped.signature": (
            "Removed earlier thinking, whose signatures the provider no longer accepts.",
            "已移除较早的思考内容，服务商不再接受其签名。",
        ),
        "stripped.bytes": (
            "Replaced old media with notes, because the request was too large to send.",
            "请求体过大，已将较早的媒体内容替换为说明。",
        ),
        "pinned": ("Added the pinned text to the conversation's memory.", "已将固定内容加入对话记忆。"),
        "skipped": (
            "Nothing to compress: a summary would not make these {before} tokens fewer.",
            "无需压缩：摘要无法进一步缩短这 {before} tokens。",
        ),
        "skipped.bridged": (
            "The summary was not used: clearing had already made more room ({before} tokens).",
            "未使用该摘要：清除旧输出已腾出更多空间（{before} tokens）。",
        ),
        "shadow": ("[shadow: nothing was changed]", "[影子模式：未做任何更改]"),
        "run.summary": (
            "requests: {requests}, compressed: {compressed}, degraded: {degraded}, failed: {failed}. "
            "Prompts came to about {sent_tokens} tokens, and {original_tokens} without compression.",
            "请求 {requests} 次，压缩 {compressed} 次，降级 {degraded} 次，失败 {failed} 次。"
            "提示共约 {sent_tokens} tokens，未压缩时为 {original_tokens}。",
        ),
        "run.page": ("the live page is at", "实时页面："),
        "run.unused": (
            "no conversation came through the proxy. The program's own settings may name another base URL.",
            "没有对话经过代理。该程序自身的配置可能指定了其他基础 URL。",
        ),
        "other": ("Compression event: {kind}.", "压缩事件：{kind}。"),
        "about": ("about {}", "约 {}"),
        "cause.timeout": ("the summary took too long", "生成摘要超时"),
        "cause.error": ("the summarizer raised an error", "摘要器出错"),
        "cause.empty": ("the summary was empty", "摘要为空"),
        "cause.cut_off": ("the summary was cut off", "摘要被截断"),
        "cause.refused": ("the summarizer refused", "摘要器拒绝回答"),
        "cause.looping": ("the summary repeated itself", "摘要内容不断重复"),
        "cause.oversized": ("the summary was too long", "摘要过长"),
        "cause.not_smaller": ("the summary saved nothing", "摘要未能节省空间"),
        "cause.cancelled": ("the summary was cancelled", "摘要已取消"),
        "cause.circuit_breaker": (
            "summaries are paused after {} failures in a row",
            "摘要连续失败 {} 次，已暂停（熔断）",
        ),
        "cause.pins": ("the pins are too large for this window", "固定内容对此窗口而言过大"),
        "cause.newest_round": (
            "the newest round is too large, and only tool outputs can be shortened",
            "最新一轮内容过大，而只有工具输出可以截短",
        ),
    }
)


def phrase(key: str, lang: str) -> str | None:
    """`lang` may be a locale, such as zh_CN.UTF-8."""
    if lang[:2].lower() not in LANGUAGES:
        raise SettingError(f"unknown language {lang!r}: use {' or '.join(LANGUAGES)}")
    return CATALOGUE[key][LANGUAGES.index(lang[:2].lower())] if key in CATALOGUE else None
