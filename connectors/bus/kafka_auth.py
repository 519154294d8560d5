"""TLS and SASL settings, as the options that every aiokafka client takes."""

import asyncio
import ssl
from concurrent.futures import Future, wait
from pathlib import Path
from threading import Thread
from typing import Any

from aiokafka import conn
from aiokafka.abc import AbstractTokenProvider
from aiokafka.errors import KafkaConnectionError, SaslAuthenticationFailed

from common.errors import FallowError
from connectors.bus.kafka_connection import TRIES
from connectors.tls import verify_like_kubectl
from schemas.settings.config import KafkaSettings, SaslSettings


class _Tokens(AbstractTokenProvider):  # type: ignore[misc]
    """Asked at every new connection. A broker closes a connection once its token expires."""

    def __init__(self, sasl: SaslSettings, timeout_seconds: float) -> None:
        self._sasl = sasl
        self._timeout_seconds = timeout_seconds

    async def token(self) -> str:
        try:
            return await asyncio.to_thread(self.read)
        except Exception as error:  # any other kind would end one of aiokafka's tasks, with no word
            raise KafkaConnectionError(f"cannot get a token: {error}") from error

    def read(self) -> str:
        """In a thread that can be left behind, since AWS's signer takes no deadline."""
        token = Future[str]()

        def fetch() -> None:
            try:
                token.set_result(self._fetch())
            except Exception as error:
                token.set_exception(error)

        Thread(target=fetch, daemon=True).start()
        if not wait([token], self._timeout_seconds).done:
            source = self._sasl.token_file or f"AWS in {self._sasl.msk_region}"
            raise TimeoutError(f"no answer from {source} in {self._timeout_seconds:g} s")
        return token.result()

    def _fetch(self) -> str:
        if self._sasl.token_file:
            return Path(self._sasl.token_file).read_text(encoding="utf-8-sig").strip()
        try:
            from aws_msk_iam_sasl_signer import MSKAuthTokenProvider
        except ImportError:
            raise FallowError(
                "kafka.sasl.msk_region needs Fallow's msk extra: pip install '.[msk]'"
            ) from None
        token, _expiry_ms = MSKAuthTokenProvider.generate_auth_token(self._sasl.msk_region)
        return str(token)


class _OAuthExchange(conn.OAuthAuthenticator):  # type: ignore[misc]
    """A broker refuses a token by answering it (RFC 7628).

    aiokafka takes any answer for a yes, and then reads the broker's error as the answer to its next request.
    """

    async def step(self, payload: bytes | None) -> Any:
        if payload:
            raise SaslAuthenticationFailed(f"the token was refused, and may have expired: {payload.decode()}")
        return await super().step(payload)


conn.OAuthAuthenticator = _OAuthExchange


def client_options(settings: KafkaSettings) -> dict[str, Any]:
    transport = "SSL" if settings.tls else "PLAINTEXT"
    options: dict[str, Any] = {
        "bootstrap_servers": bootstrap_servers(settings),
        "security_protocol": transport,
        "request_timeout_ms": TRIES * settings.timeout.ms,
    }
    if settings.tls:
        options["ssl_context"] = _tls_context(settings)
    if sasl := settings.sasl:
        options |= {"security_protocol": f"SASL_{transport}", "sasl_mechanism": sasl.mechanism}
        if sasl.mechanism == "OAUTHBEARER":
            tokens = options["sasl_oauth_token_provider"] = _Tokens(sasl, settings.timeout.seconds)
            try:
                tokens.read()  # inside aiokafka, a failure would look like a broker that is down
            except Exception as error:
                raise FallowError(f"kafka.sasl: cannot get a token: {error}") from error
        else:
            options |= {"sasl_plain_username": sasl.username, "sasl_plain_password": sasl.password}
    return options


def bootstrap_servers(settings: KafkaSettings) -> list[str]:
    servers = [server.strip() for server in (settings.brokers or "").split(",")]
    for server in servers:
        host, _, port = server.rpartition(":")
        if not host or "/" in host or not port.isdecimal() or int(port) > 65535:
            raise FallowError(
                f"{server!r} is not a Kafka broker. Write HOST:PORT, with commas between several."
            )
    return servers


def _tls_context(settings: KafkaSettings) -> ssl.SSLContext:
    try:
        context = verify_like_kubectl(ssl.create_default_context(cafile=settings.ca_file))
        if settings.cert_file:
            context.load_cert_chain(settings.cert_file, settings.key_file)
    except OSError as error:
        raise FallowError(f"cannot load kafka.ca_file, cert_file or key_file: {error}") from error
    return context
