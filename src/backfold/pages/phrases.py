"""What the live page says, as (key, English, Chinese)."""

from __future__ import annotations

PHRASES = (
    ("conversations", "Conversations", "对话"),
    ("conversation", "Conversation", "对话"),
    ("stored", "{} stored, the most recently used first.", "共 {} 个，最近使用的在前。"),
    (
        "none_yet",
        "No conversation yet. Point an agent at this proxy, and it will appear here.",
        "还没有对话。将智能体指向此代理后，对话会显示在这里。",
    ),
    ("find", "Conversation id", "对话 ID"),
    ("go", "Open", "打开"),
    ("last_request", "Last request", "最近请求"),
    ("requests", "Requests", "请求数"),
    ("context", "Context use", "上下文用量"),
    ("of", "{} of {}", "{} / {}"),
    ("tokens_saved", "Tokens saved", "节省的 tokens"),
    ("tokens_sent", "{} sent", "已发送 {}"),
    ("money_saved", "Money saved, estimated", "节省的费用（估算）"),
    ("money_share", "cost without backfold: {}", "未压缩时为 {}"),
    ("waited", "{} s spent waiting", "共等待 {} 秒"),
    ("breaker", "Breaker", "熔断器"),
    ("open", "open", "已熔断"),
    ("closed", "closed", "正常"),
    ("failures", "failures in a row: {}", "连续失败 {} 次"),
    ("open_until", "next try after", "下次尝试不早于"),
    ("tenant", "tenant {}", "租户 {}"),
    ("shadow", "shadow", "影子模式"),
    (
        "shadow_note",
        "Shadow mode: nothing was changed or saved. These figures show what would have happened.",
        "影子模式：未做任何更改，也未产生节省。以下数字是假设启用后的结果。",
    ),
    (
        "estimate",
        "Tokens and money are estimates. Prompts cost {} and summaries {}, against {} without backfold. "
        "Both sides use the prompt cache, which each fold or clearing breaks, so the saving can be negative.",
        "tokens 和费用均为估算值。提示花费 {}，摘要花费 {}；未压缩时为 {}。"
        "两者均已计入提示缓存；每次折叠或清除都会使缓存失效，因此节省额可能为负。",
    ),
    (
        "stand_in",
        "A model has no listed price, so stand-in prices are used.",
        "有模型没有标价，已使用替代价格。",
    ),
    ("folds", "Folds", "折叠"),
    ("fold", "Fold", "折叠"),
    ("no_folds", "It has needed no fold.", "尚未折叠。"),
    ("shrank", "{} to {} tokens, summary by {}", "从 {} 降至 {} tokens，摘要来自 {}"),
    ("show_fold", "Show the memory text and its rounds", "查看记忆文本及其对应的轮次"),
    ("events", "Events", "事件"),
    ("no_events", "No events.", "暂无事件。"),
    ("memory", "Memory text: what the agent was told", "记忆文本：智能体收到的内容"),
    ("replaced", "The rounds it replaced: messages {} to {}", "被替换的轮次：第 {} 至 {} 条消息"),
    ("replaced_none", "It replaced no further message", "没有替换更多消息"),
    ("system", "system", "系统"),
    ("user", "user", "用户"),
    ("model", "model", "模型"),
    ("call", "tool call", "工具调用"),
    ("result", "tool output", "工具输出"),
    ("reasoning", "reasoning", "推理"),
    ("media", "media", "媒体"),
    ("other", "other content", "其他内容"),
    (
        "left_out",
        "{} more characters. “backfold sessions export” gives them all.",
        "另有 {} 个字符。可用“backfold sessions export”导出全文。",
    ),
    (
        "too_large",
        "This message is over 1 MiB, so only the start of its JSON is shown. "
        "“backfold sessions export” gives it whole.",
        "此消息超过 1 MiB，仅显示其 JSON 的开头。可用“backfold sessions export”导出全文。",
    ),
    ("previous", "Previous", "上一页"),
    ("next", "Next", "下一页"),
    ("page", "Page {} of {}", "第 {} 页，共 {} 页"),
    (
        "stale",
        "Not updating: the proxy or its store does not answer. Trying again.",
        "已停止更新：代理或其存储没有响应。正在重试。",
    ),
    (
        "store_down",
        "The store is down. Agents go on from memory, and their new turns do not show here.",
        "存储不可用。智能体会依靠内存继续运行，但新的请求不会显示在这里。",
    ),
    (
        "text_withheld",
        "The text of conversations is hidden, because other clients may have this token too. "
        "Start the proxy with --operator-token, and use that one.",
        "对话文本已隐藏，因为其他客户端也可能持有此令牌。请用 --operator-token 启动代理，并改用该令牌。",
    ),
    ("store_unread", "The store cannot be read.", "无法读取存储。"),
    ("store_busy", "The store is busy.", "存储正忙。"),
    ("damaged", "A stored record is damaged, or was just deleted.", "有存储记录已损坏，或刚被删除。"),
    ("no_conversation", "No conversation has this id.", "没有此 ID 的对话。"),
    ("no_fold", "The conversation has no such fold.", "该对话没有此折叠。"),
    ("no_route", "There is no such page. Try /_backfold/.", "没有此页面。请访问 /_backfold/。"),
    ("bad_page", "A page number must be a whole number from 1.", "页码必须是从 1 开始的整数。"),
    ("read_only", "Only GET and HEAD are allowed here.", "此处只允许 GET 和 HEAD。"),
    ("foreign_origin", "Other sites' pages cannot read this.", "其他网站的页面不能读取此内容。"),
    (
        "foreign_host",
        "Without a token, this is served only as localhost or a loopback address.",
        "未设置令牌时，只能通过 localhost 或回环地址访问。",
    ),
    (
        "needs_token",
        "Send the token in an x-backfold-token header, or first in the path: /TOKEN/_backfold/.",
        "请在 x-backfold-token 请求头中发送令牌，或将其放在路径开头：/TOKEN/_backfold/。",
    ),
    (
        "needs_operator_token",
        "This needs the operator token, in an x-backfold-token header or first in the path.",
        "此处需要运维令牌，请放在 x-backfold-token 请求头中或路径开头。",
    ),
)


def phrases(lang: str) -> dict[str, str]:
    return {key: zh if lang == "zh" else en for key, en, zh in PHRASES}
