import os
import shutil

import pytest

from qmill._native import library

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and library().cuda_device_count() == 0:
        if os.environ.get("QMILL_REQUIRE_GPU") == "1":
            pytest.fail("no GPU")
        pytest.skip("no GPU")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(scope="session")
def smollm():
    """The folder of a real model, from the hub or its cache."""
    from qmill._hub import locate

    try:
        return locate(SMOLLM)
    except FileNotFoundError as error:
        pytest.skip(f"needs the hub: {error}")


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a small model with random weights, a tokenizer and a chat template."""
    from support.checkpoints import save_random_llama, save_tokenizer

    folder = tmp_path_factory.mktemp("tiny") / "a modèl"
    save_random_llama(folder)
    save_tokenizer(folder)
    return folder


@pytest.fixture
def folder(tiny, tmp_path):
    """A copy of `tiny` that a test may change."""
    return shutil.copytree(tiny, tmp_path / "model")


@pytest.fixture(scope="session")
def tiny_gguf(tiny):
    from support.gguf_files import convert_to_gguf

    return convert_to_gguf(tiny, tiny.with_name("tiny.gguf"))


@pytest.fixture(scope="session")
def shared_server():
    from support.chats import scripted
    from support.servers import scripted_server

    with scripted_server(scripted("hermes")) as server:
        yield server


@pytest.fixture
def server(shared_server):
    """A server whose model writes what a test gives to `server.engine.say`."""
    shared_server.engine.say("Yes")
    return shared_server
