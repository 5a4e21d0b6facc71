"""How each real client is driven with the plugin in it, beyond what `agents.py` has."""

import json
import time

from agents import Claude, Client, Codex, Opencode, write
from support.provider import Raw, Reply
from support.replies import render
from support.streams import stream
from terminal import Terminal

FOCUS = "the purple walrus"


class Screen(Terminal):
    """A trial's client, as its user sees it."""

    def __init__(self, trial, *command):
        super().__init__(list(command), trial.work, trial.variables)
        self._screen.write_process_input = self._program.send  # Codex asks where the cursor is

    def wait_for(self, wanted):
        """`wanted` is a text on the screen, or a function."""
        deadline = time.monotonic() + 120
        while not (wanted() if callable(wanted) else wanted in self.text()):
            if time.monotonic() > deadline:
                raise RuntimeError(f"the screen never showed {wanted!r}:\n{self.text()}")
            self.settle(0.05)

    def settle(self, seconds):
        self.shows("(?!)", seconds)


class Host(Client):
    rounds = 40  # in which it folds three times
    output_chars = 12_000
    pause = 0.1  # seconds that the model takes for a turn
    compacts_alone = False  # whether it still writes its own summaries
    agent_tool = None

    def recall(self, call, arguments):
        return Reply(
            "Looking it up.", [(self.tool, {"query": arguments["query"]})], thinking="It was folded."
        )

    def delegate(self, prompt):
        return self.agent_tool, {"description": "Notes", "prompt": prompt, "subagent_type": self.agent_type}

    def own_summary(self, call, text):
        return text

    def trust(self, trial):
        """Whatever its user must do after `backfold install`."""


class ClaudeHost(Host, Claude):
    window = 200_000
    pause = 0.3  # it writes its log a moment after each reply
    rounds = 60
    tool = "mcp__backfold__recall"
    api_change = "{ messages: [...earlier, ", "{ messages: [{ unknown: 1 }, "  # it refuses what it is handed
    hints = "1"  # whether it marks its requests for a summary
    agent_tool, agent_type = "Agent", "general-purpose"
    settings = ".claude/settings.json"
    shim = ".local/share/backfold/plugins/claude/backfold/hooks/backfold.js"

    def configure(self, home, url):
        login = {"ANTHROPIC_API_KEY": "", "CLAUDE_CODE_OAUTH_TOKEN": "sk-ant-oat01-made-up"}
        small = {"CLAUDE_CODE_AUTO_COMPACT_WINDOW": "100000"}
        return super().configure(home, url) | login | small | {"CLAUDE_CODE_GATEWAY_HINT_HEADERS": self.hints}

    def compacts(self, call):
        return super().compacts(call) and b"There is nothing to summarize" not in call.raw

    def is_turn(self, call):
        return super().is_turn(call) and not super().compacts(call)

    def command(self, prompt, resume):
        return [*super().command(prompt, resume), "--output-format", "stream-json", "--verbose"]

    def delegate(self, prompt):
        name, arguments = super().delegate(prompt)
        return name, arguments | {"run_in_background": False}

    def compact(self, trial):
        trial.work_on(f"/compact {FOCUS}", 0, resume=True)
        trial.work_on("Go on.", 1, resume=True)

    def log(self, trial):
        return next((trial.home / ".claude/projects").glob("*/*.jsonl"))


class ClaudeUnmarked(ClaudeHost):
    hints, rounds = "0", 45


class PiHost(Host):
    name = "pi"
    tool = "recall"
    settings = ".pi/agent/settings.json"
    shim = ".pi/agent/extensions/backfold.js"
    api_change = "ctx.sessionManager.getSessionFile", "ctx.sessionManager.renamed"
    api, model, path = "anthropic-messages", "claude-opus-5-6", ""

    def configure(self, home, url):
        model = {"id": self.model, "reasoning": True, "contextWindow": self.window, "maxTokens": 8_192}
        if self.api == "anthropic-messages":
            model["compat"] = {"forceAdaptiveThinking": True}
        provider = {"baseUrl": url + self.path, "api": self.api, "apiKey": "made-up", "models": [model]}
        write(home / ".pi/agent/models.json", {"providers": {"scripted": provider}})
        write(home / self.settings, {"defaultProvider": "scripted", "defaultModel": self.model})
        return {"PI_OFFLINE": "1"}

    def command(self, prompt, resume):
        return ["pi", "-p", *["--continue"] * resume, prompt]

    def compacts(self, call):
        return b"context summarization assistant" in call.raw

    def read(self, call, path):
        return "read", {"path": str(path)}

    def compact(self, trial):
        with Screen(trial, "pi", "--continue") as terminal:
            terminal.wait_for("Finished.")
            terminal.enter(f"/compact {FOCUS}")
            terminal.wait_for("with your next message")
            trial.task.goal += 1
            terminal.enter("Go on.")
            terminal.wait_for(lambda: trial.task.rounds == trial.task.goal)
            terminal.settle(1)

    def log(self, trial):
        return next((trial.home / ".pi/agent/sessions").glob("*/*.jsonl"))


class PiChat(PiHost):
    api, model, path = "openai-completions", "gpt-4o", "/v1"


class PiResponses(PiHost):
    api, model, path = "openai-responses", "gpt-5", "/v1"


class PiGemini(PiHost):
    api, model, path = "google-generative-ai", "gemini-3-pro-preview", "/v1beta"


class OpencodeHost(Host, Opencode):
    rounds = 30
    tool = "recall"
    api_change = "client.config.providers", "client.config.renamed"
    agent_tool, agent_type = "task", "general"
    settings = ".config/opencode/opencode.json"
    shim = ".config/opencode/plugins/backfold.js"

    def configure(self, home, url):
        variables, file = super().configure(home, url), home / self.settings
        limit = {"context": self.window, "output": 8_192}
        provider = {
            "options": {"baseURL": f"{url}/v1", "apiKey": "made-up"},
            "models": {"claude-opus-5-6": {"reasoning": True, "limit": limit}},
        }
        chosen = {"model": "anthropic/claude-opus-5-6", "provider": {"anthropic": provider}}
        write(file, json.loads(file.read_text()) | chosen | {"$schema": "https://opencode.ai/config.json"})
        return variables | {"npm_config_offline": "true"}

    def command(self, prompt, resume):
        return [word for word in super().command(prompt, resume) if word != "--pure"]

    def compacts(self, call):
        return not call.body.get("tools") and b"NOTE-" in call.raw

    def compact(self, trial):
        with Screen(trial, "opencode", "--continue") as terminal:
            terminal.wait_for("Finished.")
            terminal.enter("/compact")
            terminal.wait_for(lambda: trial.model.own)
            terminal.settle(2)
        trial.work_on("Go on.", 1, resume=True)

    def log(self, trial):
        return None


class CodexHost(Host, Codex):
    window = 200_000
    rounds = 45
    compacts_alone = True
    settings = ".codex/config.toml"
    shim = ".codex/hooks.json"
    recall = Codex.recall

    def configure(self, home, url):
        variables, file = super().configure(home, url), home / self.settings
        trusted = f'[projects."{home.parent / "work"}"]\ntrust_level = "trusted"\n'
        write(file, f"model_auto_compact_token_limit = 45000\n{file.read_text()}\n{trusted}")
        write(home / ".codex/auth.json", {"auth_mode": "apikey", "OPENAI_API_KEY": "made-up"})
        return variables

    def own_summary(self, call, text):
        response = render(call, Reply(text), len)
        response["output"] = [{"type": "compaction", "id": "cmp_1", "encrypted_content": "unreadable"}]
        return Raw(200, iter(stream(call, response)))

    def trust(self, trial):
        with Screen(trial, "codex") as terminal:
            terminal.wait_for("Hooks need review")
            terminal.settle(1)
            terminal.enter("2")  # "Trust all and continue"
            terminal.wait_for(lambda: "trusted_hash" in (trial.home / self.settings).read_text())

    def compact(self, trial):
        own = len(trial.model.own)
        with Screen(trial, "codex", "resume", "--last", "--include-non-interactive") as terminal:
            terminal.wait_for("Finished.")
            terminal.settle(1)
            terminal.enter("/compact")
            terminal.wait_for(lambda: len(trial.model.own) > own)
            terminal.settle(2)
            trial.task.goal += 1
            terminal.enter("Go on.")
            terminal.wait_for(lambda: trial.task.rounds == trial.task.goal)
            terminal.settle(1)

    def log(self, trial):
        return max((trial.home / ".codex/sessions").rglob("*.jsonl"), key=lambda file: file.stat().st_size)


HOSTS = {
    "claude": ClaudeHost(),
    "claude-unmarked": ClaudeUnmarked(),
    "pi": PiHost(),
    "pi-chat": PiChat(),
    "pi-responses": PiResponses(),
    "pi-gemini": PiGemini(),
    "opencode": OpencodeHost(),
    "codex": CodexHost(),
}
