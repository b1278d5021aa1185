"""Runs a command with DATABASE_URL set to an empty database, on a server that ends with it."""

import os
import subprocess
import sys

from tests.postgres.servers import Postgres

with Postgres() as server:
    environment = os.environ | {"DATABASE_URL": server.create_database()}
    sys.exit(subprocess.call(sys.argv[1:], env=environment))
