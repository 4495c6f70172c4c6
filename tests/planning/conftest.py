import pytest

from devtools import qwen_shape


@pytest.fixture(scope="session")
def qwen(tmp_path_factory):
    """Qwen3.6-35B-A3B's whole header."""
    return str(qwen_shape.write_hollow(tmp_path_factory.mktemp("qwen") / "qwen.gguf"))
