"""A pytest plug-in for upstream's own tests: our package, and local models for those on the hub."""

import json
import os

import huggingface_hub
import pytest

import llamahybrid

llamahybrid.install()


def local_model(_repo, filename):
    for part, path in json.loads(os.environ["STAND_INS"]).items():
        if part in filename:
            return path
    return pytest.skip(f"there is no stand-in for {filename}")


huggingface_hub.hf_hub_download = local_model
