"""How each real client is set up, started, and made to read a file or to recall."""

import json
from base64 import urlsafe_b64encode
from datetime import UTC, datetime
from types import MappingProxyType

from isolation import BACKFOLD
from support.provider import Raw, Reply
from support.replies import render
from support.streams import stream

# An MCP server of the user's own, which `backfold run` must not hide.
OWN_SERVER = ("mine", [*BACKFOLD, "mcp", "--store", "sqlite:///unused.db"])


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content if isinstance(content, str) else json.dumps(content))


class Client:
    window = 64_000
    output_chars = 6_000
    resume_summaries = 0  # how many new summaries a resume may cost
    tool = "mcp__{}__recall"  # what it calls the tool of a server
    wired = True  # whether `backfold run` gives it the tool
    # For the task with no flags: the default model's limit, and rounds that pass the client's own.
    default_window = 1_000_000
    long_rounds = 60
    long_output_chars = 36_000
    long_remark_chars = 0
    prompt_every = 0  # rounds after which the model stops, and a hook gives it the next prompt
    resumes_by_usage = True
    login = "API key"
    for_serve = MappingProxyType({})  # the variables that the manual asks for with `backfold serve`

    def configure(self, home, url):
        """Point it at `url` the way a user would, and return its variables."""
        raise NotImplementedError

    def configure_default(self, home, url):
        """The same, with no model or limit named."""
        return self.configure(home, url)

    def log_in(self, home, secret):
        """Give it another made-up credential, and return the variables that change."""
        return {self.key_variable: secret}

    def model_option(self):
        return []

    def compacts(self, call):
        """Whether this asks for the client's own summary."""
        raise NotImplementedError

    def add_server(self, name, command, trial):
        """Add an MCP server to its settings."""
        trial.ask("mcp", "add", name, "--", *command)

    def offers(self, call, server):
        """Whether the model can call that server's tool without loading it first."""
        tools = [tool for tool in call.body.get("tools", ()) if not tool.get("defer_loading")]
        return json.dumps(self.tool.format(server)) in json.dumps(tools)

    def knows(self, call, server):
        """Whether the model is told of it, if only as a tool to load."""
        return self.tool.format(server) in str(call.body)

    def recall(self, call, arguments):
        return Reply("Looking it up.", [(self.tool.format("backfold"), arguments)], thinking="It was folded.")

    def is_turn(self, call):
        """Whether this is the agent's own loop, and not a request for a title or the like."""
        return bool(call.body.get("tools"))

    def is_own_fault(self, call):
        """Whether the provider rejects this request with no proxy in between, too."""
        return False


class Claude(Client):
    name = "claude"
    key_variable = "ANTHROPIC_API_KEY"
    window = 100_000  # half is reserved, as it asks for more output than that

    def configure(self, home, url):
        write(home / ".claude/settings.json", {"env": {"ANTHROPIC_BASE_URL": url}})
        off = ("DISABLE_TELEMETRY", "DISABLE_AUTOUPDATER", "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC")
        # Behind another base URL it loads MCP tools on demand only when told to.
        return {"ANTHROPIC_API_KEY": "fake", "ENABLE_TOOL_SEARCH": "true", **dict.fromkeys(off, "1")}

    def command(self, prompt, resume):
        return ["claude", "-p", prompt, *["--continue"] * resume, "--allowedTools", "Read"]

    def compacts(self, call):
        return b"CRITICAL: Respond with TEXT ONLY" in call.raw

    def read(self, call, path):
        return "Read", {"file_path": str(path)}


class ClaudeSubscription(Claude):
    login = "subscription"

    def log_in(self, home, secret):
        return {"ANTHROPIC_API_KEY": "", "CLAUDE_CODE_OAUTH_TOKEN": f"sk-ant-oat01-{secret}"}


class Codex(Client):
    name = "codex"
    key_variable = "CODEX_API_KEY"
    tool = "mcp__{}"  # a namespace, which holds `recall`
    default_window = 922_000
    SETTINGS = """\
sandbox_mode = "read-only"
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false
otel.metrics_exporter = "none"
features = { plugins = false, apps = false, daemon_auto_start = false, daemon_updates = false }
"""

    def configure(self, home, url):
        write(home / ".codex/config.toml", f'openai_base_url = "{url}/v1"\n{self.SETTINGS}')
        return {"CODEX_API_KEY": "fake"}

    def add_server(self, name, command, trial):
        super().add_server(name, command, trial)
        with (trial.home / ".codex/config.toml").open("a") as settings:
            settings.write("required = true\n")  # or a task this short may be over before it has started

    def offers(self, call, server):
        listed = [item for item in call.body["input"] if item.get("type") == "additional_tools"]
        names = [tool.get("name") for holder in (call.body, *listed) for tool in holder.get("tools", ())]
        return self.tool.format(server) in names

    def recall(self, call, arguments):
        response = render(call, Reply(calls=[("recall", arguments)]), len)
        response["output"][-1]["namespace"] = self.tool.format("backfold")
        return Raw(200, iter(stream(call, response)))

    def command(self, prompt, resume):
        return ["codex", "exec", "--skip-git-repo-check", *["resume", "--last"] * resume, prompt]

    def compacts(self, call):
        return '"request_kind":"compaction"' in call.headers.get("x-codex-turn-metadata", "")

    def is_turn(self, call):
        return super().is_turn(call) or call.body["input"][0].get("type") == "additional_tools"

    def read(self, call, path):
        arguments = {"cmd": f"cat {path}", "login": False}
        if call.body.get("tools"):
            return "exec_command", arguments
        return "exec", f"text((await tools.exec_command({json.dumps(arguments)})).output)"


class CodexChatGPT(Codex):
    login = "ChatGPT"

    def log_in(self, home, secret):
        account = {"chatgpt_account_id": "account", "chatgpt_user_id": "user", "chatgpt_plan_type": "plus"}
        claims = {"sub": "user", "jti": secret, "exp": 2**32, "https://api.openai.com/auth": account}
        parts = (json.dumps(part).encode() for part in ({"alg": "none"}, claims, "unsigned"))
        jwt = ".".join(urlsafe_b64encode(part).decode().rstrip("=") for part in parts)
        tokens = {"id_token": jwt, "access_token": jwt, "refresh_token": "fake", "account_id": "account"}
        now = datetime.now(UTC).isoformat()
        write(home / ".codex/auth.json", {"auth_mode": "chatgpt", "tokens": tokens, "last_refresh": now})
        return {"CODEX_API_KEY": ""}


class CodexCustom(Codex):
    login = "custom provider"
    key_variable = "MY_KEY"

    def configure(self, home, url):
        provider = f'model_providers.mine = {{ name = "Mine", base_url = "{url}/v1", env_key = "MY_KEY" }}'
        write(home / ".codex/config.toml", f'model_provider = "mine"\n{provider}\n{self.SETTINGS}')
        return {}


class Gemini(Client):
    name = "gemini"
    key_variable = "GEMINI_API_KEY"
    tool = "mcp_{}_recall"
    wired = False
    for_serve = MappingProxyType({"GEMINI_CLI_CUSTOM_HEADERS": "x-backfold-owner: me"})
    output_chars = 8_000  # it collapses old results from 256 KiB of history
    resume_summaries = 1  # once it has, a resume loses the first prompt
    default_window = 1_048_576
    long_rounds = 80
    # It collapses old results, so only what the model says can take it to its limit.
    long_output_chars, long_remark_chars = 1_000, 36_000
    prompt_every = 5  # it cuts a history only at a prompt
    resumes_by_usage = False  # it estimates the whole history, which no proxy can change

    def configure(self, home, url):
        settings = {
            "security": {"auth": {"selectedType": "gemini-api-key"}},
            "general": {"enableAutoUpdate": False, "enableAutoUpdateNotification": False},
            "privacy": {"usageStatisticsEnabled": False},
            "telemetry": {"enabled": False},
        }
        write(home / ".gemini/settings.json", settings)
        return {"GOOGLE_GEMINI_BASE_URL": url, "GEMINI_API_KEY": "fake"}

    def command(self, prompt, resume):
        return ["gemini", "--skip-trust", "-p", prompt, *["--resume", "latest"] * resume]

    def configure_default(self, home, url):
        variables, file = self.configure(home, url), home / ".gemini/settings.json"
        answer = json.dumps({"decision": "deny", "reason": "Go on."})
        hook = {"type": "command", "command": f"if rm paused 2>/dev/null; then echo '{answer}'; fi"}
        write(file, json.loads(file.read_text()) | {"hooks": {"AfterAgent": [{"hooks": [hook]}]}})
        return variables

    def model_option(self):
        return ["-m", "gemini-3.1-pro-preview"]

    def compacts(self, call):
        return not call.body.get("tools") and b"<state_snapshot>" in call.raw

    def add_server(self, name, command, trial):
        trial.ask("mcp", "add", "--scope", "user", "--trust", name, command[0], "--", *command[1:])

    def is_own_fault(self, call):
        # Its loop check and its choice of a model send a slice of the history that breaks the order of turns.
        sent = str(call.body)
        own = "unproductive_state_confidence" in sent or "Task Routing AI" in sent
        return own and "<previous_review_summary>" not in sent

    def read(self, call, path):
        return "read_file", {"file_path": str(path)}


class Opencode(Client):
    name = "opencode"
    tool = "{}_recall"
    long_rounds = 130

    def configure_default(self, home, url):
        variables, file = self.configure(home, url), home / ".config/opencode/opencode.json"
        settings = json.loads(file.read_text())
        del settings["model"]
        settings["provider"] = {"anthropic": {"options": {"baseURL": f"{url}/v1", "apiKey": "fake"}}}
        write(file, settings | {"enabled_providers": ["anthropic"]})  # its free models are not on loopback
        return variables

    def compacts(self, call):
        return not call.body.get("tools") and b"NOTE-" in call.raw and b"<summary></summary>" not in call.raw

    def configure(self, home, url):
        provider = {
            "npm": "@ai-sdk/openai-compatible",
            "options": {"baseURL": f"{url}/v1", "apiKey": "fake"},
            "models": {"m": {"limit": {"context": self.window, "output": 4_096}}},
        }
        settings = {
            "autoupdate": False,
            "share": "disabled",
            "model": "scripted/m",
            "permission": {"edit": "deny", "bash": "deny", "webfetch": "deny"},
            "provider": {"scripted": provider},
        }
        write(home / ".config/opencode/opencode.json", settings)
        off = ("AUTOUPDATE", "MODELS_FETCH", "LSP_DOWNLOAD", "DEFAULT_PLUGINS")
        return {f"OPENCODE_DISABLE_{name}": "1" for name in off}

    def log_in(self, home, secret):
        file = home / ".config/opencode/opencode.json"
        settings = json.loads(file.read_text())
        settings["provider"]["scripted"]["options"]["apiKey"] = secret
        write(file, settings)
        return {}

    def command(self, prompt, resume):
        return ["opencode", "run", "--pure", *["--continue"] * resume, prompt]

    def read(self, call, path):
        return "read", {"filePath": str(path)}


CLIENTS = {client.name: client for client in (Claude(), Codex(), Gemini(), Opencode())}
LOGINS = (*CLIENTS.values(), ClaudeSubscription(), CodexChatGPT(), CodexCustom())
