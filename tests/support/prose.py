"""Seeded text that looks like a coding agent's work: paths, symbols, logs and requests."""

NOUNS = [
    *("account", "batch", "buffer", "cache", "cart", "channel", "config", "cursor", "draft", "entry"),
    *("export", "feed", "grant", "header", "index", "invoice", "job", "ledger", "lease", "mailbox"),
    *("order", "packet", "policy", "queue", "quota", "record", "refund", "route", "schema", "shard"),
    *("socket", "stock", "tenant", "ticket", "upload", "vendor", "wallet", "worker"),
]
VERBS = [
    *("build", "check", "close", "decode", "fetch", "flush", "load", "merge", "parse", "publish"),
    *("render", "resolve", "retry", "rotate", "save", "scan", "split", "sync", "update", "verify"),
]
LINES = [
    "{path}:{n}: def {symbol}({noun}, *, limit={k}):",
    "{n}\t    {noun} = {symbol}(self.{other}, timeout={k})",
    "{n}\t    if not {noun}.{other}_id: raise {name}Error({k})",
    "{n}\tclass {name}(Base):  # owns the {other} of each {noun}",
    "tests/test_{noun}.py::test_{symbol} PASSED [{k}%]",
    "FAILED tests/test_{noun}.py::test_{symbol} - AssertionError: expected {k}, got {n}",
    '  File "{path}", line {n}, in {symbol}',
    "INFO {noun}.{other}: {verb} finished in {n} ms after {k} attempts, trace {hex}",
    "WARNING could not {verb} the {noun} because the {other} is older than {k} seconds",
    "{hex} Make {symbol} {verb} the {noun} before the {other}",
    '{{"{noun}_id": {n}, "source": "{path}", "handler": "{name}"}}',
    "The {noun} is kept until the {other} has had time to {verb}, which takes about {k} seconds.",
]
WIDE_LINES = [
    "第{n}行的 {symbol} 处理订单时超时。已重试{k}次。",
    "配置文件 {path} 缺少字段 {noun}。请检查第{n}行的缓存设置。",
    "✅ {symbol} passed in {n} ms 🎉 ({k} cases) 🚀",
]
REQUESTS = [
    "Please find out why {symbol} fails in {path} and fix it.",
    "Now make {name} {verb} the {noun} in batches of {k}. Do not edit {path}.",
    "Add tests for {symbol}, and never change the public {noun} schema.",
    "That is not quite it: keep the {noun} limit at {n} and look at {path} instead.",
]
WIDE_REQUESTS = ["请修复 {path} 里的 {symbol}。不要改动数据库结构。", "Thanks 🙏 next, tidy up {name}."]
REMARKS = [
    "I will look at how {symbol} treats the {noun}.",
    "The fault seems to be in {path}, near line {n}.",
    "{name} does not {verb} the {other}, so I am checking its callers.",
]


class Prose:
    def __init__(self, rng, wide):
        self.rng = rng
        self.lines = LINES + WIDE_LINES * wide
        self.requests = REQUESTS + WIDE_REQUESTS * wide

    def fill(self, template):
        noun, other, third = self.rng.choices(NOUNS, k=3)
        verb, bits = self.rng.choice(VERBS), self.rng.getrandbits(28)
        return template.format(
            noun=noun,
            other=other,
            verb=verb,
            path=f"src/{third}/{other}_{noun}.py",
            symbol=f"{verb}_{third}_{noun}",
            name=f"{third.title()}{other.title()}",
            n=bits % 997 + 1,
            k=bits % 89 + 2,
            hex=f"{bits:07x}",
        )

    def request(self):
        return self.fill(self.rng.choice(self.requests))

    def remark(self):
        return self.fill(self.rng.choice(REMARKS))

    def output(self, marker, chars):
        """Exactly `chars` long, if that leaves room for the marker at both ends."""
        room = max(0, chars - 2 * len(marker) - 2)
        lines, length = [], 0
        while length <= room:
            lines.append(self.fill(self.rng.choice(self.lines)))
            length += len(lines[-1]) + 1
        return "\n".join([marker, "\n".join(lines)[:room], marker])
