"""Check the undocumented names of Faust, mode and aiokafka that `streams.kafka` uses or overrides.

Python silently accepts an override of a name that a library has removed, so an upgrade must fail here.
"""

import ast
import importlib
import inspect
import pkgutil
import re
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import AsyncMock, Mock

import faust
import pytest
from aiokafka import AIOKafkaConsumer, AIOKafkaProducer, ConsumerRecord, TopicPartition
from aiokafka.client import AIOKafkaClient
from aiokafka.consumer.fetcher import READ_COMMITTED, Fetcher, FetchResult, PartitionRecords
from aiokafka.consumer.group_coordinator import GroupCoordinator
from aiokafka.consumer.subscription_state import (
    Assignment,
    Subscription,
    SubscriptionState,
    TopicPartitionState,
)
from aiokafka.producer.message_accumulator import BatchBuilder, MessageAccumulator, MessageBatch
from aiokafka.producer.sender import Sender
from aiokafka.protocol.fetch import FetchRequest
from aiokafka.record.memory_records import MemoryRecords
from faust.tables.manager import TableManager
from faust.transport.drivers.aiokafka import AIOKafkaConsumerThread, Consumer, Transport

import streams.kafka
from streams.kafka.throttled_consumer import RawRecordConsumer, ThrottledConsumer
from tests.support.record_batches import encode_batch

LIBRARIES = {"aiokafka", "faust", "mode"}
KAFKA_DIRECTORY = Path(streams.kafka.__file__).parent
SOURCE_ROOT = KAFKA_DIRECTORY.parents[1]
NAMED_TUPLE_API = {"_asdict", "_fields", "_replace"}

# Every private name that the code accesses, and the names that it uses on the libraries' internal objects.
# Overriding methods are not listed: `get_library_subclasses` finds them.
LIBRARY_ATTRIBUTES = {
    AIOKafkaClient: ["fetch_all_metadata", "force_metadata_update"],
    AIOKafkaConsumer: ["_client", "_coordinator", "_fetcher", "_subscription"],
    AIOKafkaConsumerThread: ["_consumer", "_ensure_consumer", "call_thread"],
    AIOKafkaProducer: ["_message_accumulator", "_sender", "client"],
    Assignment: ["active", "state_value", "tps"],
    BatchBuilder: ["size"],
    Consumer: ["_read_offset", "_thread"],
    faust.App: ["boot_strategy", "consumer_generation_id", "on_first_start"],
    Fetcher: ["_proc_fetch_request", "_records"],
    FetchResult: [
        "_partition_records",
        "_topic_partition",
        "_update_position",
        "check_assignment",
        "getall",
        "has_more",
    ],
    GroupCoordinator: [
        "_do_commit_offsets",
        "_do_heartbeat",
        "_send_req",
        "check_errors",
        "fetch_committed_offsets",
    ],
    MessageAccumulator: ["_batches", "drain_by_nodes"],
    MessageBatch: ["_builder"],
    PartitionRecords: ["_aborted_transactions", "next_fetch_offset"],
    Sender: ["close"],
    Subscription: ["assignment"],
    SubscriptionState: ["fetch_context", "reassignment_in_progress", "subscription"],
    TableManager: ["_update_channels", "on_start", "recovery"],
    TopicPartitionState: ["has_valid_position", "lso", "position", "timestamp"],
    Transport: ["Consumer"],
}


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and name not in NAMED_TUPLE_API


def is_library_class(cls):
    return cls.__module__.partition(".")[0] in LIBRARIES


def has_attribute(cls, name):
    """Return True if `name` is a class attribute of `cls`, or a library class in its MRO assigns it."""
    if hasattr(cls, name):
        return True
    assignment = re.compile(rf"\bself\.{name}(: [^=\n]+)? = ")
    return any(assignment.search(inspect.getsource(base)) for base in cls.__mro__ if is_library_class(base))


def get_library_subclasses():
    """Return the classes of `streams.kafka` that inherit from a library's class."""
    subclasses = []
    for module_info in pkgutil.iter_modules(streams.kafka.__path__, "streams.kafka."):
        module = importlib.import_module(module_info.name)
        for _, cls in inspect.getmembers(module, inspect.isclass):
            if cls.__module__ == module.__name__ and any(map(is_library_class, cls.__mro__)):
                subclasses.append(cls)
    return subclasses


def get_private_accesses(path):
    """Return the `ast.Attribute` nodes in the file `path` whose attribute is private."""
    nodes = ast.walk(ast.parse(path.read_text()))
    return [node for node in nodes if isinstance(node, ast.Attribute) and is_private(node.attr)]


def is_own_access(node):
    return ast.unparse(node.value) in ("self", "super()")


def get_own_private_names(path):
    """Return the names of the functions in the file `path`, and of the attributes that it sets on `self`."""
    nodes = ast.walk(ast.parse(path.read_text()))
    names = {node.name for node in nodes if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)}
    for node in get_private_accesses(path):
        if is_own_access(node) and isinstance(node.ctx, ast.Store):
            names.add(node.attr)
    return names


def create_fetch_result(partition, data):
    """Return what aiokafka buffers for `partition` after fetching the batches in `data`."""
    records = MemoryRecords(data)
    partition_records = PartitionRecords(partition, records, [], 0, None, None, True, READ_COMMITTED)
    assignment = Mock(active=True)
    assignment.state_value.return_value = Mock(paused=False, position=0)
    return FetchResult(partition, assignment=assignment, partition_records=partition_records, backoff=0)


@pytest.mark.parametrize("cls", LIBRARY_ATTRIBUTES, ids=lambda cls: cls.__name__)
def test_library_attributes_exist(cls):
    assert [name for name in LIBRARY_ATTRIBUTES[cls] if not has_attribute(cls, name)] == []


def test_library_subclasses_are_discovered():
    assert {"BatchConsumer", "ThrottledConsumer"} <= {cls.__name__ for cls in get_library_subclasses()}


@pytest.mark.parametrize("cls", get_library_subclasses(), ids=lambda cls: cls.__name__)
def test_overrides_match_base_class(cls):
    """A method has `@override` if and only if the base class has its name."""
    for name, method in vars(cls).items():
        if inspect.isfunction(method) and not name.startswith("__"):
            is_marked = getattr(method, "__override__", False)
            assert is_marked == has_attribute(cls.__base__, name), name


@pytest.mark.parametrize("cls", get_library_subclasses(), ids=lambda cls: cls.__name__)
def test_unmarked_private_methods_are_called(cls):
    """A private method that neither overrides nor is called is an override of a name the base lacks."""
    accessed_names = {node.attr for node in get_private_accesses(Path(inspect.getfile(cls)))}
    for name, method in vars(cls).items():
        if inspect.isfunction(method) and is_private(name) and not getattr(method, "__override__", False):
            assert name in accessed_names


@pytest.mark.parametrize("path", sorted(KAFKA_DIRECTORY.glob("*.py")), ids=lambda path: path.name)
def test_private_accesses_are_listed(path):
    listed_names = {name for names in LIBRARY_ATTRIBUTES.values() for name in names}
    own_names = get_own_private_names(path)
    for node in get_private_accesses(path):
        is_own_name = is_own_access(node) and node.attr in own_names
        assert is_own_name or node.attr in listed_names, f"{path.name}:{node.lineno}: {node.attr}"


def test_no_private_access_outside_kafka_package():
    """Checks `streams.runtime`, and every other module that imports one of the libraries."""
    library_import = re.compile(rf"^\s*(from|import) ({'|'.join(LIBRARIES)})\b", re.MULTILINE)
    for package in ("freshrec", "store", "streams"):
        for path in (SOURCE_ROOT / package).rglob("*.py"):
            uses_library = path.parent.name == "runtime" or library_import.search(path.read_text())
            if uses_library and path.parent != KAFKA_DIRECTORY:
                accesses = [node.attr for node in get_private_accesses(path) if not is_own_access(node)]
                assert accesses == [], path


@pytest.mark.parametrize("consumer_class", [RawRecordConsumer, ThrottledConsumer])
async def test_record_copy_is_skipped_per_consumer(consumer_class, monkeypatch):
    """Other aiokafka consumers in the process still get a `ConsumerRecord`."""
    partition = TopicPartition("topic", 0)
    data = encode_batch("none", [b"value"])
    response = SimpleNamespace(topics=[("topic", [(0, 0, 1, data)])])
    monkeypatch.setattr(AIOKafkaClient, "send", AsyncMock(return_value=response))
    monkeypatch.setattr(AIOKafkaConsumer, "start", AsyncMock())
    consumer = consumer_class()

    async def process_fetch_request(_assignment, broker_id, request):
        return await consumer._client.send(broker_id, request)

    fetcher = SimpleNamespace(
        _records={partition: create_fetch_result(partition, data)},
        _proc_fetch_request=process_fetch_request,
        close=AsyncMock(),
    )
    consumer._fetcher = fetcher
    await consumer.start()
    assert await fetcher._proc_fetch_request(None, 0, Mock(FetchRequest))
    await consumer.stop()

    [raw_record] = fetcher._records[partition].getall(None)
    assert raw_record.value == b"value"
    assert not isinstance(raw_record, ConsumerRecord)
    [copied_record] = create_fetch_result(partition, data).getall()
    assert isinstance(copied_record, ConsumerRecord)
