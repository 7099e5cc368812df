"""Settings of the pipeline and of its connections to Kafka and Redis."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args
from urllib.parse import urlsplit

from pydantic import Field, SecretStr, field_validator, model_validator

from recommender.notification_settings import NotificationSettings
from streams.common.addresses import split_address
from streams.common.mapping_settings import MappingSettings
from streams.messages.record_batch import RecordKind
from streams.messages.timestamps import parse_time

TopicRole = Literal["purchases", "items", "recommendations", "notifications", "rejected"]
TopicName = Annotated[str, Field(pattern=r"^[A-Za-z0-9._-]{1,200}$")]


def _is_none(value: Any) -> bool:
    """Flags, variables and TOML have no null, so the text "none" unsets a stored setting."""
    return str(value).lower() == "none"


class StreamSettings(NotificationSettings, MappingSettings):
    """The settings of one pipeline process. Field docstrings are command-line help."""

    kafka: str = "localhost:9092"
    """Kafka brokers, as HOST:PORT with commas between."""
    kafka_tls: bool | None = None
    """Reach Kafka over TLS. On by itself if a username or a TLS file is given."""
    kafka_ca_file: Path | None = None
    """The certificate authority that signed the brokers', as PEM, instead of the system's."""
    kafka_cert_file: Path | None = None
    """Our own certificate, as PEM, for brokers that want one."""
    kafka_key_file: Path | None = None
    """Its key, unless that is in the same file."""
    kafka_username: str | None = None
    """For a SASL login. The password goes in FRESHREC_KAFKA_PASSWORD."""
    kafka_password: SecretStr | None = None
    """It has no flag, because other users can read a command line."""
    kafka_sasl: Literal["plain", "scram-sha-256", "scram-sha-512"] = "plain"
    """The login's mechanism."""
    redis: str = Field("redis://localhost:6379", repr=False)
    """Redis, as redis://[:PASSWORD@]HOST:PORT[/DATABASE]."""
    prefix: TopicName = "freshrec"
    """Begins the names of the topics, the consumer group and the Redis keys."""
    purchases_topic: TopicName | None = None
    """Instead of PREFIX.purchases."""
    items_topic: TopicName | None = None
    """Instead of PREFIX.items."""
    recommendations_topic: TopicName | None = None
    """Instead of PREFIX.recommendations."""
    notifications_topic: TopicName | None = None
    """Instead of PREFIX.notifications."""
    rejected_topic: TopicName | None = None
    """Instead of PREFIX.rejected."""
    orders_topic: TopicName | None = None
    """Also read this topic of your own orders, as the paths describe them."""
    partitions: int = Field(8, ge=1, le=256)
    """Partitions of the purchases, recommendations and notifications topics, if they have to be created."""
    refresh_period: float = Field(0.01, gt=0, le=3600)
    """Seconds from one refresh of touched users to the next."""
    at: int | None = None
    """Pins the clock to this time; none unpins it. A file's later purchases and refunds are left out."""
    retention: float | None = Field(None, gt=0, le=36_500)
    """Delete purchases and refunds this many days behind the clock. none, as in a new store, keeps all."""
    scrub_period: float = Field(3600, ge=1, le=30 * 86_400)
    """After an erase, Redis rewrites its append-only file, at most once in this many seconds."""
    session_timeout: float = Field(10, ge=1, le=1800)
    """Seconds of silence after which Kafka gives a worker's partitions to the others."""
    log_format: Literal["auto", "text", "json"] = "auto"
    """auto is text on a terminal and JSON lines elsewhere."""

    @property
    def kafka_uses_tls(self) -> bool:
        """`kafka_tls` if it is set, or else whether a username or a TLS file is given."""
        if self.kafka_tls is not None:
            return self.kafka_tls
        return bool(self.kafka_username or self.kafka_ca_file or self.kafka_cert_file)

    def get_topic_name(self, role: TopicRole | RecordKind) -> str:
        """Return the topic that is configured for `role`, by default PREFIX.ROLE."""
        return getattr(self, f"{role}_topic") or f"{self.prefix}.{role}"

    def get_input_topics(self) -> dict[str, RecordKind]:
        """Return the record kind of each input topic, by topic name."""
        return {
            self.get_topic_name(kind): kind
            for kind in get_args(RecordKind)
            if kind != "orders" or self.orders_topic
        }

    @model_validator(mode="after")
    def _check_topics_distinct(self) -> Self:
        roles = get_args(TopicRole)
        topic_names = {self.get_topic_name(role) for role in roles}
        if len(topic_names) < len(roles):
            raise ValueError(f"{', '.join(roles)} each need a topic of their own")
        if self.orders_topic in topic_names:
            raise ValueError("--orders-topic is read beside the purchases topic, and must differ from it")
        return self

    @model_validator(mode="after")
    def _check_credentials_complete(self) -> Self:
        if bool(self.kafka_username) != bool(self.kafka_password):
            raise ValueError("a Kafka login needs both --kafka-username and FRESHREC_KAFKA_PASSWORD")
        if self.kafka_key_file and not self.kafka_cert_file:
            raise ValueError("--kafka-key-file needs --kafka-cert-file")
        return self

    @field_validator("at", mode="before")
    @classmethod
    def _parse_pinned_time(cls, value: Any) -> int | None:
        if _is_none(value):
            return None
        milliseconds = parse_time(str(value))
        if milliseconds <= 0:
            raise ValueError("the clock must be after 1970")
        return milliseconds

    @field_validator("retention", mode="before")
    @classmethod
    def _parse_retention(cls, value: Any) -> Any:
        return None if _is_none(value) else value

    @field_validator("kafka")
    @classmethod
    def _normalize_brokers(cls, value: str) -> str:
        if "@" in value:
            raise ValueError("a login goes in --kafka-username and FRESHREC_KAFKA_PASSWORD")
        brokers = [broker.strip().removeprefix("kafka://") for broker in value.split(",")]
        try:
            has_hosts = all(split_address(broker)[0] for broker in brokers)
        except ValueError:
            has_hosts = False
        if not has_hosts:
            raise ValueError("give each broker as HOST:PORT, such as localhost:9092")
        return ",".join(brokers)

    @field_validator("redis")
    @classmethod
    def _validate_redis_url(cls, value: str) -> str:
        try:
            parts = urlsplit(value)
            is_valid = parts.scheme == "unix" or (parts.scheme in ("redis", "rediss") and parts.port != 0)
            # A password with an unescaped / or ? would be parsed as part of the host or the path,
            # and error messages print those.
            is_valid &= parts.scheme == "unix" or "@" not in parts.path + parts.query + parts.fragment
        except ValueError:
            is_valid = False
        if not is_valid:
            raise ValueError("give a URL such as redis://localhost:6379, with any password percent-encoded")
        return value
