"""Bedrock's region, and signing a call with the credentials that boto3 would use."""

from __future__ import annotations

import os
from functools import cached_property
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import httpx2


class CredentialsError(Exception):
    """There is nothing to sign with."""


class Account:
    """botocore is loaded only when the environment's variables do not settle a question."""

    def __init__(self) -> None:
        self.can_sign = find_spec("botocore") is not None
        self.secrets: list[str] = []  # when AWS refuses a signature, it quotes the session's token

    @cached_property
    def _session(self) -> Any:
        from botocore.session import Session

        return Session()

    @cached_property
    def region(self) -> str:
        named = os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION")
        if named or not self.can_sign:
            return named or ""
        from botocore.exceptions import BotoCoreError

        try:
            return str(self._session.get_config_variable("region") or "")
        except BotoCoreError:  # such as a profile that does not exist
            return ""

    def sign(self, request: httpx2.Request) -> None:
        from botocore.auth import SigV4Auth
        from botocore.awsrequest import AWSRequest
        from botocore.exceptions import BotoCoreError, ClientError

        try:
            found = self._session.get_credentials()
            credentials = found and found.get_frozen_credentials()
        except (BotoCoreError, ClientError) as error:
            raise CredentialsError(f"the AWS credentials cannot be loaded: {type(error).__name__}") from None
        if not credentials:
            raise CredentialsError("there are no AWS credentials, and AWS_BEARER_TOKEN_BEDROCK is not set")
        self.secrets[:] = [*self.secrets[-1:], credentials.token] if credentials.token else []
        host = request.url.host.split(".")
        region = host[host.index("bedrock-runtime") + 1] if "bedrock-runtime" in host[:-1] else self.region
        unsigned = AWSRequest(request.method, str(request.url), data=request.content)
        SigV4Auth(credentials, "bedrock", region).add_auth(unsigned)
        request.headers.update(dict(unsigned.headers))
