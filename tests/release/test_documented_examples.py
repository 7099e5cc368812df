"""The examples and names in the docs of release 0.1.0 still work."""

import copy
import doctest
import hashlib
import json
import pickle
import random
import re
import socket
import threading
import tomllib
import uuid
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import pytest

from recommender import Recommender, Settings
from tests.release.comparison import assert_superset
from tests.release.frozen_documents import (
    DOCUMENT_DIRECTORY,
    get_code_blocks,
    get_command,
    get_json_examples,
    get_table_names,
    read_document,
)
from tests.release.shell import Shell
from tests.support.cluster import Cluster
from tests.support.commands import parse_json_lines, select_latest_lists, wait_until, write_csv
from tests.support.http_client import HttpClient

NOW = 1_798_884_000  # 2027-01-02T10:00:00Z, as in the docs
DAY = 86_400
USER_IDS = {f"user-{number}" for number in range(40)}
ITEM_IDS = [f"item-{number}" for number in range(40)]
LIST_FIELDS = ("user_id", "item_ids", "scores", "reasons", "because", "as_of")
PURCHASES, ITEMS, (LIST_MESSAGE,), (REJECTION,) = get_json_examples("messages.md")
FLAGS = {line.split()[0]: line.split()[1:] for line in read_document("flags").splitlines()}


def make_shell(directory):
    """Return a shell whose directory has `purchases.csv`."""
    generator = random.Random(1)
    rows = [
        (user_id, item_id, timestamp)
        for user_id in sorted(USER_IDS)
        for timestamp in generator.sample(range(NOW - 100 * DAY, NOW - DAY), 4)
        for item_id in generator.sample(ITEM_IDS, 2)
    ]
    write_csv(directory / "purchases.csv", "user_id,item_id,timestamp", rows)
    return Shell(directory)


def assign_http_address(shell):
    """Substitute a free loopback port for port 8080, and return its address."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    shell.substitutions |= {f"{host}:8080": address for host in ("localhost", "127.0.0.1", "0.0.0.0")}
    return address


def connect_shell(shell, kafka, redis_url):
    """Point the shell at the test servers under a new prefix, and return a `Cluster` for that prefix."""
    prefix = f"release-{uuid.uuid4().hex[:8]}"
    shell.variables |= {"FRESHREC_KAFKA": kafka, "FRESHREC_REDIS": redis_url, "FRESHREC_PREFIX": prefix}
    shell.substitutions |= {
        "localhost:9092": kafka,
        "redis://localhost:6379": redis_url,
        "redis://old:6379": redis_url,
        "redis://new:6379": f"{redis_url}/1",
        "freshrec.recommendations": f"{prefix}.recommendations",
        "freshrec.notifications": f"{prefix}.notifications",
    }
    return Cluster(kafka, redis_url, prefix, shell.directory)


def write_program(shell, path, source):
    (shell.directory / path).parent.mkdir(exist_ok=True)
    (shell.directory / path).write_text(shell.substitute_addresses(source))


def run_json_command(shell, command):
    return json.loads(shell.run_command(command).read_stdout())


def wait_for_output(read_output, expected):
    def check_output():
        assert expected in read_output()

    wait_until(check_output, timeout=120)  # The first start may compile the kernels.


def wait_for_ratings(shell, user_id, item_ids):
    def check_ratings():
        assert run_json_command(shell, f"freshrec inspect {user_id} --json")["ratings"].keys() == item_ids

    wait_until(check_ratings)


def assert_fields(actual, example):
    assert actual.keys() >= example.keys()
    for name, value in example.items():
        assert type(actual[name]) is type(value), name


def get_item_ids(message):
    return [item["item_id"] for item in message["items"]]


@pytest.fixture
def shell(tmp_path):
    return make_shell(tmp_path)


def test_documents_are_unchanged():
    """A project-wide rename must not reach the frozen copies."""
    content = b"".join(path.read_bytes() for path in sorted(DOCUMENT_DIRECTORY.glob("*.txt")))
    assert (
        hashlib.sha256(content).hexdigest()
        == "0660fa5d6826d18fa614cbd100df8fb7fd10ae98d0249d94ab1fb7cd4c254d70"
    )


class TestPython:
    @pytest.fixture
    def engine(self, ranker):
        engine = Recommender(Settings(ranker=ranker, top=2))
        engine.add_launches(["mug", "tea", "jam"], [NOW - 90 * DAY, NOW - DAY, NOW - DAY])
        engine.add_purchases(["ann", 7, 7], ["mug", "mug", "tea"], [NOW - 40 * DAY, NOW, NOW])
        return engine

    def test_doctest(self):
        (source,) = get_code_blocks("python.md", "python")
        example = doctest.DocTestParser().get_doctest(source, {}, "python.md", None, 0)
        assert doctest.DocTestRunner().run(example) == (0, 8)

    def test_calls(self, engine):
        known, unknown = engine.recommend(user_ids=["ann", 99], at=NOW)
        assert (known.user_id, known.item_ids[0], known.as_of) == ("ann", "tea", NOW)
        assert (unknown.user_id, set(unknown.reasons)) == ("99", {"trending"})
        assert engine.ratings(user_id="ann").keys() == {"mug"}
        assert engine.norm(user_id="ann") == pytest.approx(engine.ratings("ann")["mug"])
        assert engine.neighbours(user_id="ann").keys() == {"7"}

    def test_clock(self, engine):
        assert engine.recommend(["ann"])[0].as_of == NOW
        assert engine.recommend(["ann"], at=NOW + DAY)[0].as_of == NOW + DAY
        assert engine.recommend(["ann"], at=NOW - DAY)[0].as_of == NOW + DAY

    def test_bad_arguments(self, engine):
        with pytest.raises((TypeError, ValueError)):
            engine.add_purchases(user_ids=["ann", None], item_ids=["jam", "jam"], timestamps=[NOW, NOW])
        with pytest.raises((TypeError, ValueError)):
            engine.add_launches(item_ids=["mug"], timestamps=[NOW, NOW])
        assert engine.ratings("ann").keys() == {"mug"}

    def test_tuple_behaviour(self, engine):
        first, second = engine.recommend(["ann", 7], at=NOW)
        values = tuple(getattr(first, name) for name in LIST_FIELDS)
        assert (*first,) == values
        assert (first[0], first[-1], first[1:3], len(first)) == ("ann", NOW, values[1:3], 6)
        assert first == engine.recommend(["ann"], at=NOW)[0]
        assert first != second
        for duplicate in (pickle.loads(pickle.dumps(first)), copy.copy(first)):
            assert duplicate == first
            assert tuple(duplicate) == values
        assert json.loads(json.dumps(first._asdict())) == dict(zip(LIST_FIELDS, values, strict=True))


class TestNames:
    def test_commands(self):
        assert {usage.split()[0] for usage in get_table_names("commands.md", "Command")} == FLAGS.keys()

    @pytest.mark.parametrize("command", FLAGS)
    def test_flags(self, shell, command):
        """Unknown flags are refused before `--help` applies, so a hidden alias also passes."""
        arguments = " ".join(f"{flag} 1" for flag in FLAGS[command])
        assert "Usage:" in shell.run_command(f"freshrec {command} {arguments} --help").read_stdout()

    def test_unknown_flag(self, shell):
        assert "--unknown" in shell.run_command("freshrec run --unknown 1 --help", exit_code=2).read_stderr()

    def test_settings(self, shell):
        """`schema` validates the file, and connects to nothing."""
        names = get_table_names("settings.md", "Setting")
        values = {name: name for name in names}
        values |= dict.fromkeys(("neighbours", "voters", "top", "new_for", "partitions", "retention"), 7)
        values |= {name: 7 for name in names if re.search(r"^notify_|_period$|_timeout$", name)}
        values |= {name: "purchases.csv" for name in names if name.endswith("_file")}
        values |= {name: f"{name}-0123456789" for name in names if name.endswith("_token")}
        values |= dict.fromkeys(("repeats", "notify", "kafka_tls"), True)
        values |= tomllib.loads(get_code_blocks("settings.md", "toml")[0])
        values |= {
            "ranker": "pure",
            "kafka": "localhost:9092",
            "kafka_sasl": "scram-sha-512",
            "redis": "rediss://:PASSWORD@localhost:6380",
            "at": "2027-01-02T10:00:00Z",
            "log_format": "json",
            "http": "8080",
            "time_format": "day-first",
            "timezone": "Europe/London",
            "guest_ids": ["0"],
        }
        lines = [f"{name} = {json.dumps(value)}\n" for name, value in values.items()]
        (shell.directory / "all.toml").write_text("".join(lines))
        assert "items_topic" in shell.run_command("freshrec schema asyncapi --config all.toml").read_stdout()
        (shell.directory / "all.toml").write_text("unknown_key = 1")
        output = shell.run_command("freshrec schema asyncapi --config all.toml", exit_code=1)
        assert "unknown_key" in output.read_stderr()

    @pytest.mark.parametrize("name", ["openapi", "purchases", "items", "recommendations", "rejected"])
    def test_schema(self, shell, name):
        assert run_json_command(shell, f"freshrec schema {name}").keys() & {"$schema", "openapi"}


class TestWithoutKafka:
    def test_run(self, shell):
        output = shell.run_command(get_command("README.md", "run purchases.csv  "))
        published = select_latest_lists(parse_json_lines(output.read_stdout()))
        assert published.keys() == USER_IDS
        assert_fields(published["user-0"], LIST_MESSAGE)

    def test_settings_precedence(self, shell):
        (source,) = get_code_blocks("settings.md", "toml")
        (shell.directory / "freshrec.toml").write_text(f"{source}top = 1\nneighbours = 1\n")
        shell.variables |= {"FRESHREC_TOP": "2", "FRESHREC_NEIGHBOURS": "2"}
        shell.run_command("freshrec run purchases.csv --data-dir state --ranker paper --top 3")
        settings = run_json_command(shell, "freshrec status --data-dir state --json")["settings"]
        assert_superset(settings, tomllib.loads(source) | {"top": 3, "neighbours": 2})

    def test_recommend(self, shell):
        write_csv(shell.directory / "items.csv", "id,title", [(item_id, "Mug") for item_id in ITEM_IDS])
        flags = "--items items.csv --at 2027-01-02T10:00:00Z --user user-0 --user unknown"
        output = shell.run_command(f"freshrec recommend purchases.csv {flags}")
        known, unknown = parse_json_lines(output.read_stdout())
        assert_superset(known, {"user_id": "user-0", "as_of": "2027-01-02T10:00:00Z", "ranker": "blend"})
        assert [item["title"] for item in known["items"]] == ["Mug"] * 10
        assert {item["reason"] for item in unknown["items"]} == {"trending"}

    def test_pipe(self, shell):
        events = [*PURCHASES[:2], {"user_id": "u2", "item_id": "i2", "timestamp": NOW}]
        (shell.directory / "purchases.jsonl").write_text(
            "".join(f"{json.dumps(event)}\n" for event in events)
        )
        with shell.start_command(get_command("commands.md", "freshrec run -")) as output:
            wait_for_output(output.read_stdout, '"u2"')
            inspection = run_json_command(shell, "freshrec inspect u1 --data-dir state --json")
        assert inspection["ratings"].keys() == {"i9", "i2", "i5"}

    def test_dry_run(self, shell):
        header = "InvoiceNo,StockCode,Description,Quantity,InvoiceDate,CustomerID"
        rows = [
            ("1", "22139", "Mug", 2, "2010-12-01 08:26", "17850.0"),
            ("C2", "22139", "Mug", -1, "2010-12-02 08:26", "17850.0"),
            ("3", "22139", "Mug", 1, "2010-12-03 08:26", ""),
        ]
        write_csv(shell.directory / "orders.csv", header, rows)
        output = shell.run_command(get_command("files.md", "--dry-run"))
        summary = output.read_stdout() + output.read_stderr()
        assert get_code_blocks("files.md", "text")[0].splitlines()[0] in summary
        assert "Used 2 of 3 rows" in summary

    def test_evaluate(self, shell):
        command = get_command("evaluation.md", "freshrec evaluate")
        assert command.startswith(get_command("README.md", "freshrec evaluate"))
        table = shell.run_command(command).read_stdout()
        assert all(name in table for name in ("blend", "paper", "pure", "trending", "NDCG"))
        assert "<svg" in (shell.directory / "report.html").read_text()

    def test_evaluate_json(self, shell):
        result = run_json_command(shell, "freshrec evaluate purchases.csv --protocol split --json")
        assert all(f'"{name}"' in json.dumps(result["rankers"]) for name in ("value", "low", "high"))

    def test_tune(self, shell):
        shell.run_command(f"{get_command('evaluation.md', 'freshrec tune')} --seconds 1")
        assert "table" in tomllib.loads((shell.directory / "freshrec.toml").read_text())
        assert run_json_command(shell, "freshrec recommend purchases.csv --user user-0")["items"]

    def test_demo(self, shell):
        output = shell.run_command("freshrec demo --seconds 1 --seed 1")
        assert "http://127.0.0.1:" in output.read_stdout() + output.read_stderr()


class TestHttp:
    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, tmp_path_factory):
        shell = make_shell(tmp_path_factory.mktemp("serve"))
        address = assign_http_address(shell)
        shell.variables["FRESHREC_HTTP"] = address
        command = get_command("http.md", "--serve")
        assert command == get_command("README.md", "--serve")
        with shell.start_command(command) as output:
            wait_for_output(output.read_stdout, "user-0")
            client = HttpClient.connect_when_ready(output.log_directory / "stderr")
            yield SimpleNamespace(shell=shell, client=client)

    def test_curl(self, server):
        kitchen = ["mug", "tea", "pan", "lid", "pot"]
        items = [
            {"item_id": item_id, "categories": ["kitchen"], "launched_at": NOW - DAY} for item_id in kitchen
        ]
        server.client.fetch_body("/v1/items", items)
        assert run_json_command(server.shell, get_command("http.md", "/v1/purchases"))["accepted"] == 1
        message = run_json_command(server.shell, get_command("http.md", "/v1/users/u1"))
        assert (message["user_id"], get_item_ids(message)) == ("u1", ["pot"])
        assert (server.shell.directory / "freshrec-data").is_dir()

    @pytest.mark.parametrize("route", get_table_names("http.md", "Route"))
    def test_route(self, server, route):
        method, path = route.split()
        if path == "/v1/stream":
            with server.client.open_stream("user_id=listener") as messages:
                server.client.fetch_body("/v1/purchases", {"user_id": "listener", "item_id": "item-0"})
                assert_fields(next(messages), LIST_MESSAGE)
            return
        bodies = {
            "/v1/recommendations": {"item_ids": ["mug"]},
            "/v1/purchases": PURCHASES,
            "/v1/items": ITEMS,
        }
        body = bodies[path] if method == "POST" else None
        if path == "/v1/purchases":
            body = [event | {"user_id": "u2"} for event in body]  # The erase must not affect test_curl.
        assert server.client.send_request(path.replace("{id}", "item-0"), body).status == 200

    def test_openapi(self, server):
        assert "/v1/purchases" in server.client.fetch_body("/openapi.json")["paths"]

    def test_error(self, server):
        ((expected,),) = get_json_examples("http.md")
        response = server.client.send_request("/v1/purchases", [PURCHASES[0], {"item_id": "i9"}])
        assert response.status == 400
        assert_superset(response.body, expected)

    def test_metrics(self, server):
        def check_metrics():
            text = server.client.fetch_body("/metrics")
            for metric in get_table_names("operations.md", "`freshrec_…`"):
                name, _, label = metric.removesuffix("}").partition("{")
                suffix = rf'\{{.*\b{label}="' if label else r"(_bucket)?[ {]"
                assert re.search(rf"^freshrec_{name}{suffix}", text, re.MULTILINE), metric

        wait_until(check_metrics, timeout=10)


class TestReadmeWorker:
    @pytest.fixture(scope="class")
    @classmethod
    def worker(cls, kafka, redis_url, tmp_path_factory):
        shell = make_shell(tmp_path_factory.mktemp("worker"))
        with (
            connect_shell(shell, kafka, redis_url) as cluster,
            shell.start_command(get_command("README.md", "freshrec worker")) as output,
        ):
            wait_for_output(output.read_stderr, '"ready"')
            shell.run_command(get_command("README.md", "freshrec send"))

            def check_lists():
                assert cluster.read_lists().keys() == USER_IDS

            wait_until(check_lists)
            yield SimpleNamespace(shell=shell, cluster=cluster, output=output)

    def test_readme_subscriber(self, worker):
        write_program(worker.shell, "readme.py", get_code_blocks("README.md", "python")[0])
        with worker.shell.start_command("python readme.py") as output:
            wait_for_output(output.read_stdout, "user-0 ['")
        assert not output.read_stderr()

    def test_messages(self, worker):
        """Also runs `examples/subscriber.py`, which must see u1's list and then the tombstone."""
        write_program(worker.shell, "subscriber.py", read_document("subscriber.py"))
        with worker.shell.start_command("python subscriber.py") as output:
            worker.cluster.produce(ITEMS, "items")
            worker.cluster.produce(PURCHASES[:2])
            wait_for_ratings(worker.shell, "u1", {"i9", "i2", "i5"})
            worker.cluster.produce(PURCHASES[2:3])
            wait_for_ratings(worker.shell, "u1", {"i2", "i5"})
            wait_for_output(output.read_stdout, '{"user_id": "u1", "items": ["')
            worker.cluster.produce(PURCHASES[3:])
            wait_for_output(output.read_stdout, '{"user_id": "u1", "items": null}')
        lists = select_latest_lists(
            parse_json_lines(worker.shell.run_command("freshrec tail --no-follow").read_stdout())
        )
        assert_superset(lists["u1"], {"items": [], "erased": True})
        assert_fields(lists["user-0"], LIST_MESSAGE)
        assert_superset(lists["user-0"], {"ranker": "blend", "schema_version": 1})
        items = [item for message in lists.values() for item in message["items"]]
        assert_fields(next(item for item in items if item.get("because")), LIST_MESSAGE["items"][0])

    def test_rejection(self, worker):
        worker.cluster.produce([REJECTION["value"].encode()], partition=REJECTION["partition"])

        def check_rejection():
            output = worker.shell.run_command("freshrec tail rejected --no-follow")
            assert output.read_stdout()
            return parse_json_lines(output.read_stdout())[0]

        rejection = wait_until(check_rejection)
        assert_fields(rejection, REJECTION)
        overrides = {"topic": worker.cluster.get_topic_name("purchases"), "offset": rejection["offset"]}
        assert_superset(rejection, REJECTION | overrides)

    def test_status(self, worker):
        command = get_command("operations.md", "freshrec status")
        labels = re.findall(r"^\w+", worker.shell.run_command(command).read_stdout(), re.MULTILINE)
        assert set(labels) >= set(
            re.findall(r"^\w+", get_code_blocks("operations.md", "text")[0], re.MULTILINE)
        )
        status = run_json_command(worker.shell, f"{command} --json")
        assert status["problems"] == []
        assert status["partitions"][0].keys() >= {"offset", "lag"}

    def test_health(self, worker):
        output = worker.shell.run_command("freshrec health --redis redis://localhost:6379")
        assert output.process.returncode == 0

    def test_logs(self, worker):
        records = parse_json_lines(worker.output.read_stderr())
        assert all(record.keys() >= {"time", "level", "event", "message", "logger"} for record in records)
        assert {record["event"] for record in records} >= {"loaded", "ready"}

    def test_backup(self, worker):
        worker.shell.run_command(get_command("operations.md", "freshrec export"))
        worker.shell.run_command(get_command("operations.md", "freshrec restore"))
        inspection = run_json_command(worker.shell, "freshrec inspect user-0 --json --redis redis://new:6379")
        rows = (worker.shell.directory / "purchases.csv").read_text().splitlines()
        assert inspection["ratings"].keys() == {
            row.split(",")[1] for row in rows if row.startswith("user-0,")
        }


class TestHttpWorker:
    """A worker with the tokens of http.md and the order topic of files.md."""

    @pytest.fixture(scope="class")
    @classmethod
    def worker(cls, kafka, redis_url, tmp_path_factory):
        shell = make_shell(tmp_path_factory.mktemp("worker"))
        address = assign_http_address(shell)
        script = get_code_blocks("http.md", "sh")[-1].partition("freshrec worker")[0]
        variables = shell.run_command(f"{script}env | grep _TOKEN= | grep ^FRESHREC_").read_stdout()
        shell.variables |= dict(line.split("=") for line in variables.splitlines())
        shell.variables["FRESHREC_RANKER"] = "paper"  # Its notifications depend on no learned weights.
        shell.variables["FRESHREC_NOTIFY_STRENGTH"] = "0.01"
        with connect_shell(shell, kafka, redis_url) as cluster:
            shell.substitutions["shop.orders"] = cluster.get_topic_name("orders")
            write_program(shell, "freshrec.toml", get_code_blocks("files.md", "toml")[0])
            cluster.create_producer().list_topics(
                cluster.get_topic_name("orders"), timeout=10
            )  # This creates the topic.
            with shell.start_command(get_command("http.md", "--http 0.0.0.0")) as output:
                wait_for_output(output.read_stderr, '"ready"')
                client = HttpClient.connect_when_ready(
                    output.log_directory / "stderr", shell.variables["FRESHREC_HTTP_TOKEN"]
                )
                yield SimpleNamespace(shell=shell, cluster=cluster, client=client, address=address)

    def test_tokens(self, worker):
        output = worker.shell.run_command(get_command("http.md", "Authorization"))
        assert "freshrec_ready 1" in output.read_stdout()
        assert HttpClient(f"http://{worker.address}").send_request("/metrics").status == 401

    def test_push_sender(self, worker):
        requests = []

        class PushHandler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
                requests.append((self.headers["Idempotency-Key"], body))
                self.send_response(200)
                self.end_headers()

        ((example,),) = get_json_examples("notifications.md")
        item = {name: example[name] for name in ("item_id", "title", "attributes")}
        worker.client.fetch_body("/v1/items", item)
        # The old purchase lowers u2's mean rating, so that u2's vote for a new item is positive.
        worker.client.fetch_body(
            "/v1/purchases", {"user_id": "u2", "item_id": "old", "timestamp": NOW - 100 * DAY}
        )
        worker.client.fetch_body(
            "/v1/purchases", [{"user_id": user_id, "item_id": "i1"} for user_id in ("u1", "u2")]
        )
        wait_for_output(worker.cluster.read_lists, "u1")
        worker.client.fetch_body("/v1/purchases", {"user_id": "u2", "item_id": item["item_id"]})
        with HTTPServer(("127.0.0.1", 0), PushHandler) as service:
            threading.Thread(target=service.serve_forever, daemon=True).start()
            worker.shell.substitutions["https://push.example"] = f"http://127.0.0.1:{service.server_port}"
            write_program(worker.shell, "examples/push_sender.py", read_document("push_sender.py"))
            try:
                with worker.shell.start_command(get_command("notifications.md", "push_sender.py")):
                    wait_for_output(lambda: repr(requests), "u1")
            finally:
                service.shutdown()
        output = worker.shell.run_command("freshrec tail notifications --no-follow")
        notification = select_latest_lists(parse_json_lines(output.read_stdout()))["u1"]
        assert_fields(notification, example)
        assert_superset(notification, item | {"schema_version": 1})
        assert (notification["notification_id"], {"to": "u1", "text": "Blue mug"}) in requests

    def test_order_topic(self, worker):
        def make_order(customer_id, product_ids, financial_status):
            return {
                "customer": {"id": customer_id},
                "line_items": [{"product_id": product_id} for product_id in product_ids],
                "created_at": "2027-01-02T10:00:00Z",
                "financial_status": financial_status,
            }

        orders = [
            make_order(0, [1], "paid"),
            make_order(5, [1], "pending"),
            make_order(5, [2], "refunded"),
            make_order(5, [2], "paid"),
            make_order(5, [3, 4], "paid"),
        ]
        worker.cluster.produce(orders, "orders", partition=0)
        wait_for_ratings(worker.shell, "5", {"3", "4"})
        assert run_json_command(worker.shell, "freshrec status --json")["records"]["filtered"] == 2
