"""`freshrec tail`: print the messages of a Kafka topic."""

import asyncio
from typing import Annotated, get_args

import typer

from freshrec.cli.options import KAFKA_SETTINGS, TOPIC_SETTINGS, with_settings
from freshrec.console.terminal import print_lines
from freshrec.settings.app import AppSettings
from streams.common.settings import TopicRole

_TOPIC_HELP = "recommendations, notifications, rejected, or a topic's full name."


@with_settings(*KAFKA_SETTINGS, *TOPIC_SETTINGS)
def tail(
    settings: AppSettings,
    topic: Annotated[str, typer.Argument(metavar="[TOPIC]", help=_TOPIC_HELP)] = "recommendations",
    follow: Annotated[bool, typer.Option(help="Wait for more, or stop at the topic's present end.")] = True,
) -> None:
    """Print an output topic from its start, as JSON lines."""
    topic_names_by_role = {role: settings.get_topic_name(role) for role in get_args(TopicRole)}
    asyncio.run(_print_topic(settings, topic_names_by_role.get(topic, topic), follow))


async def _print_topic(settings: AppSettings, topic: str, follow: bool) -> None:
    from streams.kafka.subscriber import read_topic

    async for records in read_topic(settings, topic, follow):
        print_lines(record.message for record in records)
