import os
import subprocess

import pytest
from support import chain_model
from support.processes import LLAMAHYBRID, http_server


@pytest.fixture(scope="session")
def options(tmp_path_factory):
    cache = {"LLAMAHYBRID_CACHE": str(tmp_path_factory.mktemp("cache"))}
    return {"stderr": subprocess.DEVNULL, "env": os.environ | cache}


@pytest.fixture(scope="session")
def serve(options):
    """serve(model, *flags) is a context manager that gives a server's address."""
    command = [*LLAMAHYBRID, "serve", "-t", 1, "--no-warmup", "-m"]
    return lambda *arguments: http_server([*command, *arguments], **options)


@pytest.fixture(scope="session")
def serve_stock(options):
    """The same for llama-cpp-python's server."""
    command = [*LLAMAHYBRID, "run", "-m", "llama_cpp.server", "--verbose", "false"]
    command += ["--n_ctx", 512, "--n_threads", 1, "--n_threads_batch", 1, "--model"]
    return lambda *arguments: http_server([*command, *arguments], "v1/models", **options)


@pytest.fixture(scope="session")
def chain(tmp_path_factory):
    return chain_model.write(tmp_path_factory.mktemp("chain") / "chain.gguf")


@pytest.fixture(scope="session")
def scripted(serve, chain):
    """A server with one slot, whose model says what a request's script does."""
    with serve(chain, "-c", 4096, "-np", 1) as url:
        yield url


@pytest.fixture(scope="session")
def stock(serve_stock, chain):
    with serve_stock(chain) as url:
        yield url
