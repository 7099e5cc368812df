"""Connection options for Kafka clients, including TLS and SASL, and messages for connection failures."""

import ssl
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from aiokafka import errors
from aiokafka.conn import create_conn

from streams.common.errors import BrokerError
from streams.common.settings import StreamSettings

_METADATA_MAX_AGE_MS = 10_000
_PROBE_TIMEOUT_MS = 5000


def get_client_options(settings: StreamSettings) -> dict[str, Any]:
    """Return the keyword arguments that every aiokafka client needs for the cluster in `settings`."""
    return {
        "bootstrap_servers": settings.kafka,
        "metadata_max_age_ms": _METADATA_MAX_AGE_MS,
        **_get_security_options(settings),
    }


def _get_security_options(settings: StreamSettings) -> dict[str, Any]:
    protocol = "SSL" if settings.kafka_uses_tls else "PLAINTEXT"
    options: dict[str, Any] = {"client_id": "freshrec", "security_protocol": protocol}
    if settings.kafka_uses_tls:
        options["ssl_context"] = _create_tls_context(settings)
    if settings.kafka_username and settings.kafka_password:
        options |= {
            "security_protocol": f"SASL_{protocol}",
            "sasl_mechanism": settings.kafka_sasl.upper(),
            "sasl_plain_username": settings.kafka_username,
            "sasl_plain_password": settings.kafka_password.get_secret_value(),
        }
    return options


def _create_tls_context(settings: StreamSettings) -> ssl.SSLContext:
    flags_to_check = "--kafka-ca-file"
    try:
        context = ssl.create_default_context(cafile=settings.kafka_ca_file)
        if settings.kafka_cert_file:
            flags_to_check = "--kafka-cert-file and --kafka-key-file"
            context.load_cert_chain(settings.kafka_cert_file, settings.kafka_key_file, password="")
    except OSError as error:
        problem = "not PEM, or has a passphrase" if isinstance(error, ssl.SSLError) else error.strerror
        raise BrokerError(f"A TLS file cannot be used ({problem}). Check {flags_to_check}.") from error
    return context


@asynccontextmanager
async def translate_kafka_errors(settings: StreamSettings) -> AsyncIterator[None]:
    """Raise each Kafka error or `TimeoutError` in the block as a `BrokerError` that names the cause."""
    broker_label = f"Kafka at {settings.kafka}"
    try:
        yield
    except (errors.KafkaConnectionError, errors.NodeNotReadyError, TimeoutError) as error:
        diagnosis = await _diagnose_connection(settings)
        raise BrokerError(f"Cannot reach {broker_label}. {diagnosis}") from error
    except errors.TopicAuthorizationFailedError as error:
        topics = _format_denied_topics(error)
        raise BrokerError(f"{broker_label} denied access to a topic ({topics}). Grant it.") from error
    except errors.GroupAuthorizationFailedError as error:
        raise BrokerError(
            f"{broker_label} denied the consumer group {settings.prefix}. Grant it Read."
        ) from error
    except errors.KafkaError as error:
        raise BrokerError(f"{broker_label} failed a request: {error}") from error


def _format_denied_topics(error: Exception) -> str:
    """aiokafka raises `error` with no argument, with one topic name, or with a set of names."""
    if not error.args:
        return "one that freshrec reads or writes"
    topics = error.args[0]
    return topics if isinstance(topics, str) else ", ".join(sorted(topics))


async def _diagnose_connection(settings: StreamSettings) -> str:
    """Connect to the first bootstrap server to find the cause, which aiokafka's client does not report."""
    first_server = settings.kafka.partition(",")[0]
    host, _, port = first_server.rpartition(":")
    try:
        options = _get_security_options(settings) | {"request_timeout_ms": _PROBE_TIMEOUT_MS}
        connection = await create_conn(host.strip("[]"), int(port), **options)
    except ssl.SSLCertVerificationError as error:
        return f"Its certificate failed ({error.verify_message}). Check --kafka-ca-file and the host's name."
    except errors.SaslAuthenticationFailed:
        return "It refused the login. Check --kafka-username, FRESHREC_KAFKA_PASSWORD and --kafka-sasl."
    except errors.UnsupportedSaslMechanismError, errors.IllegalSaslStateError:
        return f"It does not take a {settings.kafka_sasl} login. Check --kafka-sasl and --kafka-username."
    except ssl.SSLError, ConnectionResetError, errors.KafkaError:
        return "It ended the connection. Check --kafka-tls, and --kafka-cert-file if it wants one."
    except OSError:
        return "Start it, or correct --kafka."
    connection.close()
    login_hint = "" if settings.kafka_username else "Give --kafka-username if it needs a login. "
    return f"It answers, but serves nothing. {login_hint}Check the addresses that it advertises."
