"""All that backfold needs to know of a made-up API, which shares no path, field or error with a real one."""

from backfold.providers.base import Api, Provider, RequestFields
from backfold.providers.replies import Answer, UsageFields


class ToyProvider(Provider):
    name = "toy"
    api = Api("http://127.0.0.1:9", "TOY_URL", ("TOY_KEY",))
    path = "/toy/talk"
    list_field = "lines"
    parts_field = "words"
    roles = {"rules": "system", "human": "user", "bot": "model"}  # noqa: RUF012
    usage_fields = UsageFields(prompt=("heard",), output=("spoken",), places=("meter",))
    request_fields = RequestFields(not_inherited="mood")
    overflow_words = ("The jar holds {limit} beads, not {tokens}.",)

    def answer(self, response):
        return Answer(response["saying"], "cut_off" if response["ending"] == "out_of_breath" else "done")
