"""A Dask cluster across runs: changed model files, threads, and a lost scheduler."""

import json
import os
import re
import subprocess
import sys
import time
from contextlib import ExitStack, closing
from pathlib import Path

import distributed
import pytest

from explorer.analysis.query import ModelInfoQuery
from explorer.core.model import ModelSpec
from explorer.engine import core, dask_client
from explorer.engine.dask_client import DaskClient
from explorer.errors import UserError
from explorer.model.loading.loader import load_model
from tests.support import tiny

LOOPBACK = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
STUDIES_PAGE = Path(__file__).parents[2] / "docs" / "studies.md"


def test_a_worker_reloads_its_model_only_if_the_files_have_changed(tmp_path, monkeypatch):
    spec, loaded_models = ModelSpec(tiny.build_model(tmp_path / "model")), []
    load = load_model

    def record_load(*arguments):
        loaded_models.append(load(*arguments))
        return loaded_models[-1]

    def get_revision(address):
        with closing(DaskClient(address, spec, print)) as client:
            ((_, info),) = client.map_queries([ModelInfoQuery()])
        return info.revision

    monkeypatch.setattr(core, "load_model", record_load)
    monkeypatch.setattr(dask_client, "_core_cache", dask_client._CoreCache())
    options = {"protocol": "tcp", "host": "127.0.0.1", "dashboard_address": None}
    with distributed.LocalCluster(n_workers=1, processes=False, **options) as local_cluster:
        address = local_cluster.scheduler_address
        old_revision = get_revision(address)
        assert (get_revision(address), len(loaded_models)) == (old_revision, 1)
        tiny.build_model(tmp_path / "model", initializer_range=0.1)
        new_revision = get_revision(address)
    assert len(loaded_models) == 2
    assert old_revision != new_revision == core.EngineCore(spec).run_query(ModelInfoQuery()).revision


@pytest.fixture
def start_dask(tmp_path):
    """A function that starts a `dask` process, with no thread limit in its environment."""
    environment = {k: v for k, v in os.environ.items() if not k.endswith("_NUM_THREADS")}
    with ExitStack() as stack:

        def start_process(*arguments):
            dask_command = [Path(sys.executable).with_name("dask"), *arguments, *LOOPBACK]
            process = stack.enter_context(subprocess.Popen(dask_command, cwd=tmp_path, env=environment))
            stack.callback(process.kill)
            return process

        yield start_process


@pytest.fixture
def scheduler(start_dask, tmp_path):
    """Its process and its address."""
    path = tmp_path / "scheduler.json"
    process = start_dask("scheduler", "--port", "0", "--scheduler-file", path)
    while not (path.exists() and path.read_text().endswith("}")):
        assert process.poll() is None
        time.sleep(0.1)
    return process, json.loads(path.read_text())["address"]


def test_the_documented_worker_has_no_thread_limit(scheduler, start_dask):
    _, address = scheduler
    options = re.search(r"^dask worker \S+ (.*) &$", STUDIES_PAGE.read_text(), re.MULTILINE)[1]
    start_dask("worker", address, *options.split())
    with distributed.Client(address) as client:
        client.wait_for_workers(1, timeout=120)
        assert client.submit(os.getenv, "OMP_NUM_THREADS").result() is None


@pytest.mark.parametrize("has_pending_job", [False, True])
def test_a_lost_scheduler_is_a_user_error(scheduler, monkeypatch, has_pending_job):
    process, address = scheduler
    monkeypatch.setattr(dask_client, "_CONNECT_SECONDS", 3)

    def generate_queries():
        yield ModelInfoQuery()
        process.kill()

    with closing(DaskClient(address, ModelSpec("unused"), print)) as client:
        if not has_pending_job:
            process.kill()
            process.wait()
        with pytest.raises(UserError, match=r"scheduler at .* was lost"):
            list(client.map_queries(generate_queries()))
