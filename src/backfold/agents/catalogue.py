"""What the two agents tell the user, as (English, Chinese). Events have their own messages."""

from __future__ import annotations

from types import MappingProxyType

from backfold import BackfoldError, CompressionError
from backfold.core.catalogue import LANGUAGES
from backfold.core.text import one_line

CATALOGUE = MappingProxyType(
    {
        "error": ("Error: {cause}", "错误：{cause}"),
        "model.name": (
            "{name!r} is not FORMAT:MODEL, where FORMAT is one of {formats}.",
            "{name!r} 不符合 FORMAT:MODEL 的形式，FORMAT 可以是 {formats}。",
        ),
        "model.url": (
            "{url!r} is not an http:// or https:// URL.",
            "{url!r} 不是 http:// 或 https:// 地址。",
        ),
        "model.no_key": ("{name} needs a key: set {variable}.", "{name} 需要密钥：请设置 {variable}。"),
        "model.bad_key": (
            "{variable} holds characters that no key has.",
            "{variable} 含有密钥中不应出现的字符。",
        ),
        "model.window": (
            "The window of {name} is unknown: pass --window.",
            "{name} 的窗口大小未知：请传入 --window。",
        ),
        "model.unreachable": (
            "Cannot reach {host} ({detail}). Check that the server is up, and --base-url.",
            "无法连接 {host}（{detail}）。请检查服务器是否在运行，以及 --base-url。",
        ),
        "model.broken": ("The connection to {host} broke ({detail}).", "与 {host} 的连接中断（{detail}）。"),
        "model.unauthorized": (
            "{host} wants a valid key: check {variable} ({detail}).",
            "{host} 需要有效的密钥：请检查 {variable}（{detail}）。",
        ),
        "model.not_found": (
            "{host} has no such model or path: check --model and --base-url ({detail}).",
            "{host} 没有该模型或路径：请检查 --model 和 --base-url（{detail}）。",
        ),
        "model.error": ("{host} answered with an error ({detail}).", "{host} 返回了错误（{detail}）。"),
        "model.unreadable": (
            "The answer from {host} broke off, or is not in this format.",
            "{host} 的回答中途中断，或不符合此格式。",
        ),
        "stop.cut_off": ("The model's answer was cut off.", "模型的回答被截断。"),
        "stop.refused": ("The model refused to answer.", "模型拒绝回答。"),
        "stop.empty": ("The model's answer was empty.", "模型的回答为空。"),
        "stop.max_rounds": ("Stopped at the limit of {rounds} rounds.", "已达到 {rounds} 轮的上限，停止。"),
        "review.no_git": ("git is not installed.", "未安装 git。"),
        "review.git": ("git failed: {detail}", "git 出错：{detail}"),
        "review.merge": (
            "That is a diff against several parents. Name two revisions, as in HEAD~1..HEAD.",
            "这是针对多个父提交的差异。请指定两个修订，例如 HEAD~1..HEAD。",
        ),
        "review.outside": ("{path} is outside the working folder.", "{path} 不在工作目录内。"),
        "review.unknown": (
            "{path} is neither a revision range nor a path.",
            "{path} 既不是修订范围，也不是路径。",
        ),
        "review.nothing": ("No changes to review.", "没有需要审查的改动。"),
        "review.round": ("round {number}", "第 {number} 轮"),
        "review.progress": ("{done} of {total} files done", "已完成 {done}/{total} 个文件"),
        "review.conclusions": ("Conclusions", "结论"),
        "review.findings": ("Findings", "发现的问题"),
        "review.missed": ("Not reviewed", "未审查"),
        "review.total": (
            "Files reviewed: {done} of {total}. Findings: {findings}.",
            "已审查 {done}/{total} 个文件，发现 {findings} 个问题。",
        ),
        "severity.error": ("error", "错误"),
        "severity.warning": ("warning", "警告"),
        "severity.note": ("note", "提示"),
        "status.reviewed": ("reviewed", "已审查"),
        "status.skipped": ("skipped", "已跳过"),
        "status.incomplete": ("incomplete", "未完成"),
        "state.none": ("not compressed", "未压缩"),
        "state.started": ("summarizing", "后台总结中"),
        "state.waiting": ("waiting for a summary", "等待摘要"),
        "state.compressed": ("compressed", "已压缩"),
        "state.degraded": ("light mode", "轻量模式"),
        "state.failed": ("summary failed", "摘要失败"),
        "reason.binary": ("It is a binary file.", "这是二进制文件。"),
        "reason.no_text": ("No line has changed.", "没有改动任何一行。"),
        "reason.repository": ("It is a repository of its own.", "这是一个独立的仓库。"),
        "reason.unreadable": ("It cannot be read.", "无法读取。"),
        "reason.too_large": ("The diff is too large, even in parts.", "差异过大，即使拆分也无法审查。"),
        "reason.long_line": ("One line is too long for this window.", "有一行过长，此窗口无法容纳。"),
        "reason.interrupted": ("The review was interrupted.", "审查被中断。"),
        "reason.part": ("Part {part} of {parts}: {reason}", "第 {part}/{parts} 部分：{reason}"),
        "chat.welcome": (
            "{model}, with a window of {window} tokens. /help lists the commands.",
            "{model}，窗口为 {window} tokens。输入 /help 查看命令。",
        ),
        "chat.goodbye": (
            "Saved. To come back: /session resume {id}",
            "已保存。如需继续：/session resume {id}",
        ),
        "chat.waiting": (
            "… Waiting for a summary of the conversation. Esc stops waiting.",
            "… 正在等待对话摘要。按 Esc 停止等待。",
        ),
        "chat.light": (
            "Continuing in light mode. Old tool outputs cleared: {count}.",
            "以轻量模式继续。已清除 {count} 条旧的工具输出。",
        ),
        "chat.light_hint": ("  Run /compress to try a full summary.", "  可运行 /compress 尝试完整压缩。"),
        "chat.advice": (
            "  Run /compress to try again, or /session new to start afresh.",
            "  请运行 /compress 重试，或运行 /session new 开始新对话。",
        ),
        "chat.background_failure": ("In the background: {message}", "后台任务：{message}"),
        "chat.no_smaller": ("Compression saved no room.", "压缩未能节省空间。"),
        "chat.kept": (
            "Your message is kept. Press Enter to go on with it.",
            "你的消息已保留。按回车键继续。",
        ),
        "chat.interrupted": ("Interrupted.", "已中断。"),
        "chat.interrupted_wait": (
            "Interrupted. The summary goes on in the background.",
            "已中断。摘要仍在后台生成。",
        ),
        "chat.summarizing": ("A summary is being written.", "正在生成摘要。"),
        "chat.empty": ("There is nothing to compress yet.", "目前没有可压缩的内容。"),
        "chat.pinned": (
            "Pinned. It will outlast every summary, word for word.",
            "已固定。每次压缩后都会原样保留。",
        ),
        "chat.no_pins": ("Nothing is pinned. Use /pin TEXT.", "没有固定内容。用法：/pin 文本"),
        "chat.pin_too_long": (
            "Not pinned: the pins would take too much of the window.",
            "未固定：固定内容将占用过多的窗口空间。",
        ),
        "chat.no_hits": (
            "Not found in what was summarized or cleared.",
            "在已被总结或清除的内容中没有找到。",
        ),
        "chat.new": ("Started a new conversation.", "已开始新对话。"),
        "chat.resumed": ("Resumed {id}. Messages: {messages}.", "已恢复 {id}，共 {messages} 条消息。"),
        "chat.usage": (
            "{line} is not a whole command. /help lists them.",
            "{line} 不是完整的命令。输入 /help 查看命令。",
        ),
        "chat.context": (
            "{gauge}: about {tokens} of {budget} tokens\n"
            "A summary starts at {soft}, and is awaited at {hard}.\n"
            "Conversation {id} with {model}. Messages: {messages}. Pins: {pins}.",
            "{gauge}：约 {tokens} / {budget} tokens\n"
            "达到 {soft} 时开始总结，达到 {hard} 时等待摘要。\n"
            "对话 {id}，模型 {model}，消息 {messages} 条，固定内容 {pins} 条。",
        ),
        "chat.help": (
            "/compress [FOCUS]    summarize the older messages now\n"
            "/context             show how full the window is\n"
            "/pin [TEXT]          keep a text through every summary, or list the pins\n"
            "/recall QUERY        search what was summarized or cleared\n"
            "/session new         start a new conversation\n"
            "/session list        list the saved conversations\n"
            "/session resume ID   go on with one\n"
            "/exit                leave, as Ctrl-D does\n"
            "Esc or Ctrl-C ends a turn. Alt-Enter starts a new line.",
            "/compress [重点]     立即总结较早的消息\n"
            "/context             查看窗口的使用情况\n"
            "/pin [文本]          固定一段文本，使其在压缩后保留；或列出固定内容\n"
            "/recall 查询         搜索已被总结或清除的内容\n"
            "/session new         开始新对话\n"
            "/session list        列出已保存的对话\n"
            "/session resume ID   继续某个对话\n"
            "/exit                退出，同 Ctrl-D\n"
            "按 Esc 或 Ctrl-C 结束当前回合。按 Alt-Enter 换行。",
        ),
        "saved.none": ("No conversation is saved yet.", "还没有已保存的对话。"),
        "saved.unknown": (
            "No saved conversation has the id {id!r}. /session list shows them.",
            "没有 ID 为 {id!r} 的对话。可用 /session list 查看。",
        ),
        "saved.several": ("Several ids start with {id!r}.", "有多个 ID 以 {id!r} 开头。"),
        "saved.newer": ("{id} was saved by a newer backfold.", "{id} 由更新版本的 backfold 保存。"),
        "saved.damaged": ("{path} cannot be read as a conversation.", "无法将 {path} 读取为对话。"),
        "saved.format": (
            "That conversation is in another format. Start with --model {model} to resume it.",
            "该对话使用另一种格式。请用 --model {model} 启动后再恢复。",
        ),
        "saved.elsewhere": (
            "This conversation was held in {path}. Its tools now read the current folder.",
            "该对话原先在 {path} 中进行，工具现在读取的是当前目录。",
        ),
        "saved.folder": (
            "Cannot keep conversations in {path}: {detail}.",
            "无法在 {path} 中保存对话：{detail}。",
        ),
        "saved.failed": (
            "✗ Not saved in {path}: {detail}. The next turn tries again.",
            "✗ 未能保存到 {path}：{detail}。下一回合会重试。",
        ),
        "saved.forked": (
            "Another chat has changed this conversation, so yours is now saved as {id}.",
            "另一个 chat 已修改此对话，你的对话现已另存为 {id}。",
        ),
    }
)


class AgentError(BackfoldError):
    """A problem for the user, which can be told in either language."""

    def __init__(self, key: str, **facts: object) -> None:
        super().__init__(phrase(key, "en", **facts))
        self.key, self.facts = key, facts


def phrase(key: str, lang: str, /, **facts: object) -> str:
    return CATALOGUE[key][LANGUAGES.index(lang)].format(**facts)


def explain(error: Exception, lang: str) -> str:
    if isinstance(error, AgentError):
        return phrase(error.key, lang, **error.facts)
    if isinstance(error, CompressionError):
        return error.event.message(lang)
    return one_line(str(error) if isinstance(error, BackfoldError) else repr(error))
