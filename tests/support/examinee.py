"""A model on loopback that can play each role of the exam, on conversations about the codes of jars."""

import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from support.users import prose

ROLES = {"You set": "questions", "You take": "answers", "You mark": "marks", "An AI agent's": "plain"}
FACT = r"Jar (\d+) has the code (\w+)"


def jars(rounds=40, seed=0, note=""):
    """Each fact lies deep in a tool's output, so only a summary that was asked for it can hold it."""
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": f"Check shelf {seed}."},
    ]
    for number in range(rounds):
        call = {"id": f"c{number}", "type": "function", "function": {"name": "look", "arguments": "{}"}}
        fact = f"Jar {number} has the code {'abcdefghij'[number % 10] * 3}{'klmnop'[number // 10] * 3}"
        output = f"{prose(120, seed + number)}\n{fact}\n{note}\n{prose(120, seed - number - 1)}"
        messages.append({"role": "assistant", "content": None, "tool_calls": [call]})
        messages.append({"role": "tool", "tool_call_id": call["id"], "content": output})
    return {"model": "gpt-4o", "messages": messages}


def write_questions(instructions, text):
    last = int(re.search(r"messages \d+ to (\d+)", instructions)[1])
    found = re.findall(rf'(?s)message="(\d+)" from="tool">\n(?:(?!</part).)*?({FACT})', text)
    asked = [
        {
            "kind": "findings",
            "question": f"Which code has jar {jar}?",
            "key": code,
            "message": at,
            "quote": quote,
        }
        for at, quote, jar, code in found
        if int(at) <= last
    ]
    return json.dumps(asked[:14])


def answer(instructions, text):
    view, _, asked = text.rpartition("The questions:")
    known = dict(re.findall(FACT, view))
    jars_asked = re.findall(r'"(\d+)": "Which code has jar (\d+)', asked)
    return json.dumps({number: known.get(jar, "unknown") for number, jar in jars_asked})


def paper_in(text):
    return json.JSONDecoder().raw_decode(text)[0]


def mark(instructions, text):
    return json.dumps(
        {
            number: {
                letter: "right" if given == one["key"] else "wrong"
                for letter, given in one["answers"].items()
            }
            for number, one in paper_in(text).items()
        }
    )


def summary_of(wanted):
    """A summarizer that keeps the jars whose numbers are wanted."""

    def summarize(instructions, text):
        facts = [
            f"Jar {jar} has the code {code}."
            for jar, code in dict(re.findall(FACT, text)).items()
            if wanted(int(jar))
        ]
        return f"<summary>{' '.join(facts[:14])} {prose(25, len(text))}</summary>"

    return summarize


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server, body = self.server, json.loads(self.rfile.read(int(self.headers["content-length"])))
        instructions, text = (message["content"] for message in body["messages"])
        role = next((role for start, role in ROLES.items() if instructions.startswith(start)), "summary")
        reply = server.roles[role](instructions, text)
        usage = server.usage(instructions + text, str(reply), body)
        if isinstance(reply, str):
            status, whole = (
                200,
                {"choices": [{"message": {"content": reply}, "finish_reason": "stop"}], "usage": usage},
            )
            server.calls.append((role, instructions, text, usage))
        else:
            status, whole = reply
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(whole).encode())

    def log_message(self, *arguments):
        pass


class _Server(ThreadingHTTPServer):
    request_queue_size = 64


@contextmanager
def examinee():
    """A role may be replaced in `roles`, also by a function that gives a status and a body."""
    with _Server(("127.0.0.1", 0), _Handler) as server:
        server.calls, server.url = [], f"http://127.0.0.1:{server.server_port}/v1"
        server.usage = lambda prompt, reply, body: {
            "prompt_tokens": len(prompt) // 4,
            "completion_tokens": len(reply) // 4,
        }
        server.roles = {"questions": write_questions, "answers": answer, "marks": mark}
        server.roles |= {
            "summary": summary_of(lambda jar: jar != 3),
            "plain": summary_of(lambda jar: jar < 2),
        }
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()
