"""Gemini generateContent."""

import re

from support.models import gemini_version
from support.rules import Rejected
from support.signatures import digest, is_ours, verify

ANNOTATIONS = ("thought", "thoughtSignature", "thought_signature")


def field(mapping, name):
    """The API reads each field in camel case and in snake case."""
    if name in mapping:
        return mapping[name]
    return mapping.get(re.sub("[A-Z]", lambda capital: "_" + capital[0].lower(), name))


def signed_text(part):
    """What a thought signature covers, so that one moved to another part is noticed."""
    call = field(part, "functionCall")
    return digest([call["name"], call.get("args") or {}]) if call else part.get("text", "")


def check(body, model, repeated_roles=False):
    contents = body["contents"]
    if not contents:
        raise Rejected("* GenerateContentRequest.contents: contents is not specified")
    _parts(contents)
    _pairing(contents)
    _order(contents, gemini_version(model), repeated_roles)
    _signatures(contents, gemini_version(model))


def check_signature(signature, name, index):
    if not signature:
        raise Rejected(
            "Function call is missing a thought_signature in functionCall parts. This is required for "
            "tools to work correctly, and missing thought_signature may lead to degraded model "
            f"performance. Additional data, function call `default_api:{name}` , position {index + 1}."
        )


def _role(content):
    return content.get("role") or "user"


def _all(content, name):
    return [value for part in content["parts"] if (value := field(part, name)) is not None]


def _parts(contents):
    for i, content in enumerate(contents):
        where = f"* GenerateContentRequest.contents[{i}].parts"
        if _role(content) not in ("user", "model"):
            raise Rejected("Please use a valid role: user, model.")
        if not content.get("parts"):
            raise Rejected(f"{where}: contents.parts must not be empty.")
        for j, part in enumerate(content["parts"]):
            filled = any(value not in (None, "") for key, value in part.items() if key not in ANNOTATIONS)
            # Streams end with an empty text part that only carries the signature.
            if not filled and not field(part, "thoughtSignature"):
                raise Rejected(
                    f"{where}[{j}].data: required oneof field 'data' must have one initialized field"
                )
            if not isinstance((field(part, "functionResponse") or {}).get("response", {}), dict):
                raise Rejected(
                    f"Invalid value at 'contents[{i}].parts[{j}].function_response.response' "
                    "(type.googleapis.com/google.protobuf.Struct)"
                )


def _answers(response, call):
    both = response.get("id") and call.get("id")
    return response["name"] == call["name"] and (not both or response["id"] == call["id"])


def _pairing(contents):
    calls = []
    for i, content in enumerate([*contents, {"parts": []}]):
        responses = _all(content, "functionResponse")
        if responses and (not calls or _role(content) != "user"):
            raise Rejected(
                "Please ensure that function response turn comes immediately after a function call turn."
            )
        if len(responses) != len(calls) or not all(map(_answers, responses, calls)):
            raise Rejected(
                "Please ensure that the number of function response parts is equal to the number of "
                "function call parts of the function call turn."
            )
        calls = _all(content, "functionCall")
        if calls and (i == 0 or _role(content) != "model" or _role(contents[i - 1]) != "user"):
            raise Rejected(
                "Please ensure that function call turn comes immediately after a user turn or after a "
                "function response turn."
            )


def _order(contents, version, repeated_roles):
    roles = [_role(content) for content in contents]
    repeats = any(role == roles[i] for i, role in enumerate(roles[1:]))
    if roles[0] != "user" or (repeats and not repeated_roles):
        raise Rejected("Please ensure that multiturn requests alternate between user and model.")
    # Only Vertex objects to text after the responses, but a view has to suit both back ends.
    mixed = _all(contents[-1], "functionResponse") and _all(contents[-1], "text")
    if version >= (3, 6) and (roles[-1] == "model" or mixed):
        raise Rejected("Requests ending with a model turn are not supported.")
    if roles[-1] == "model":
        raise Rejected("Please ensure that multiturn requests end with a user role or a function response.")


def _signatures(contents, version):
    spoken = (i for i, c in enumerate(contents) if _role(c) == "user" and not _all(c, "functionResponse"))
    start = max(spoken, default=0)
    for i, content in enumerate(contents):
        for part in content["parts"]:
            signature = field(part, "thoughtSignature")
            if is_ours(signature) and not verify(signature, signed_text(part)):
                raise Rejected("Corrupted thought signature.")
        if i > start and version >= (3, 0):
            first = next((part for part in content["parts"] if field(part, "functionCall")), None)
            if first:
                check_signature(field(first, "thoughtSignature"), field(first, "functionCall")["name"], i)
