import contextlib
import os
import subprocess

import pytest
from support import chain_model
from support.processes import LLAMAHYBRID, http_server


@pytest.fixture(scope="session")
def serve(tmp_path_factory):
    """serve(model, flags) is a context manager that gives a server's address."""
    environment = os.environ | {"LLAMAHYBRID_CACHE": str(tmp_path_factory.mktemp("cache"))}

    @contextlib.contextmanager
    def start(model, *flags):
        command = [*LLAMAHYBRID, "serve", "-m", model, "-t", 1, "--no-warmup", *flags]
        with http_server(command, stderr=subprocess.DEVNULL, env=environment) as url:
            yield url

    return start


@pytest.fixture(scope="session")
def chain(tmp_path_factory):
    return chain_model.write(tmp_path_factory.mktemp("chain") / "chain.gguf")


@pytest.fixture(scope="session")
def scripted(serve, chain):
    """A server with one slot, whose model says what a request's script does."""
    with serve(chain, "-c", 4096, "-np", 1) as url:
        yield url
