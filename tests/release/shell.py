"""Run documented shell commands, with the test servers' addresses substituted for the documented ones."""

import os
import signal
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path


@dataclass
class Shell:
    directory: Path
    variables: dict[str, str] = field(default_factory=dict)
    substitutions: dict[str, str] = field(default_factory=dict)

    def substitute_addresses(self, text):
        for documented, actual in self.substitutions.items():
            text = text.replace(documented, actual)
        return text

    def run_command(self, command, exit_code=0):
        """Run `command` to completion, check its `exit_code`, and return its `Output`."""
        with self.start_command(command) as output:
            assert output.process.wait(timeout=180) == exit_code, f"{command}: {output.read_stderr()}"
        return output

    @contextmanager
    def start_command(self, command):
        """Run `command` in its own process group, which gets SIGTERM when the block exits."""
        environment = {name: value for name, value in os.environ.items() if not name.startswith("FRESHREC_")}
        environment["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        environment["no_proxy"] = "127.0.0.1"
        log_directory = Path(tempfile.mkdtemp(dir=self.directory))
        with (log_directory / "stdout").open("w") as stdout, (log_directory / "stderr").open("w") as stderr:
            process = subprocess.Popen(
                ["bash", "-ec", self.substitute_addresses(command)],
                cwd=self.directory,
                env=environment | self.variables,
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
                process_group=0,
            )
        try:
            yield Output(process, log_directory)
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGTERM)
                with suppress(subprocess.TimeoutExpired):
                    process.wait(timeout=35)
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()


@dataclass
class Output:
    process: subprocess.Popen
    log_directory: Path

    def read_stdout(self):
        return (self.log_directory / "stdout").read_text(encoding="utf-8")

    def read_stderr(self):
        return (self.log_directory / "stderr").read_text(encoding="utf-8")
