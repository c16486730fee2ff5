"""Fixtures that start a real PostgreSQL and a real MariaDB, each on a free loopback port with a temporary directory."""

import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

import psycopg
import pymysql
import pytest

PASSWORD = "s3cr@t/w0rd"
START_TIMEOUT_SECONDS = 60
IS_ROOT = hasattr(os, "geteuid") and os.geteuid() == 0
UNPRIVILEGED = {"user": "nobody"} if IS_ROOT else {}  # Neither server runs as root.


@dataclass
class Server:
    scheme: str
    port: int
    connection: object

    def build_url(self, password=PASSWORD, database="shop"):
        password_part = "" if password is None else f":{quote(password, safe='')}"
        return f"{self.scheme}://reader{password_part}@127.0.0.1:{self.port}/{database}"

    def execute(self, *statements):
        """Run statements as the administrator, and return the last one's rows."""
        with self.connection.cursor() as cursor:
            for statement in statements:
                cursor.execute(statement)
            return list(cursor.fetchall()) if cursor.description else None


@pytest.fixture(scope="session")
def postgresql():
    initdb, postgres = find_program("initdb"), find_program("postgres")
    with create_data_directory() as directory:
        port = find_free_port()
        data = f"--pgdata={directory}/data"
        run_command(
            [initdb, data, "-U", "admin", "--auth-host=scram-sha-256", "-E", "UTF8", "--no-locale", "-N"],
            directory,
        )
        command = [
            postgres,
            "-D",
            directory / "data",
            "-h",
            "127.0.0.1",
            "-p",
            str(port),
            "-k",
            directory,
            "-F",
        ]

        def connect(database="postgres"):
            return psycopg.connect(
                host=str(directory), port=port, user="admin", dbname=database, autocommit=True
            )

        with run_server(command, directory, connect, signal.SIGINT) as admin_connection:
            admin_connection.execute(f"CREATE USER reader SUPERUSER PASSWORD '{PASSWORD}'")
            admin_connection.execute("CREATE DATABASE shop")
            # Defaults that a load must not depend on.
            admin_connection.execute("ALTER DATABASE shop SET DateStyle = 'German'")
            admin_connection.execute("ALTER DATABASE shop SET TimeZone = 'Asia/Kolkata'")
            admin_connection.execute("ALTER DATABASE shop SET extra_float_digits = -3")
            with connect("shop") as connection:
                yield Server("postgresql", port, connection)


@pytest.fixture(scope="session")
def mariadb():
    mariadbd = find_program("mariadbd")
    with create_data_directory() as directory:
        port = find_free_port()
        common = ["--no-defaults", f"--datadir={directory}/data", "--innodb-log-file-size=8M"]
        run_command(
            [
                find_program("mariadb-install-db"),
                *common,
                "--auth-root-authentication-method=normal",
                "--skip-test-db",
            ],
            directory,
        )
        command = [
            mariadbd,
            *common,
            "--bind-address=127.0.0.1",
            f"--port={port}",
            f"--socket={directory}/socket",
        ]
        command += ["--skip-name-resolve", "--default-time-zone=+05:30"]

        def connect():
            return pymysql.connect(unix_socket=f"{directory}/socket", user="root", autocommit=True)

        with run_server(command, directory, connect, signal.SIGTERM) as connection:
            server = Server("mysql", port, connection)
            server.execute("CREATE DATABASE shop CHARACTER SET utf8mb4", "USE shop")
            server.execute(f"GRANT ALL ON shop.* TO reader@'127.0.0.1' IDENTIFIED BY '{PASSWORD}'")
            yield server


def find_program(name):
    debian_directories = [
        *map(str, sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True)),
        "/usr/sbin",
    ]
    if path := shutil.which(name, path=os.pathsep.join([os.environ["PATH"], *debian_directories])):
        return path
    if os.environ.get("CI"):
        pytest.fail(f"{name} is not installed")
    pytest.skip(f"{name} is not installed, so its server cannot be tested")


@contextmanager
def create_data_directory():
    with tempfile.TemporaryDirectory(prefix="ptreedb-server-") as directory:
        if IS_ROOT:
            shutil.chown(directory, **UNPRIVILEGED)
        yield Path(directory)


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def run_command(command, directory):
    process = subprocess.run(command, cwd=directory, capture_output=True, text=True, **UNPRIVILEGED)
    assert process.returncode == 0, process.stdout + process.stderr


@contextmanager
def run_server(command, directory, connect, stop_signal):
    log = directory / "log"
    with log.open("w") as output:
        process = subprocess.Popen(command, cwd=directory, stdout=output, stderr=output, **UNPRIVILEGED)
    try:
        deadline = time.monotonic() + START_TIMEOUT_SECONDS
        while True:
            try:
                connection = connect()
                break
            except psycopg.OperationalError, pymysql.OperationalError:
                assert process.poll() is None, log.read_text()
                assert time.monotonic() < deadline, log.read_text()
                time.sleep(0.05)
        with closing(connection):
            yield connection
    finally:
        process.send_signal(stop_signal)
        process.wait(START_TIMEOUT_SECONDS)
