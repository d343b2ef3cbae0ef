"""gloo's interface and time-out. Host names and routes are stood in for, and real groups meet on loopback."""

import datetime
import os
import socket
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from harness import RunError
from harness.runtime import network, ranks

ROUTES = """Iface\tDestination\tGateway\tFlags\tRefCnt\tUse\tMetric\tMask\tMTU\tWindow\tIRTT
docker0\t000011AC\t00000000\t0001\t0\t0\t0\t0000FFFF\t0\t0\t0
eth0\t00000000\t010200C0\t0003\t0\t0\t100\t00000000\t0\t0\t0
ib0\t006433C6\t00000000\t0001\t0\t0\t0\t00FFFFFF\t0\t0\t0
"""
DEBIAN = {"me": "127.0.1.1", "head": "198.51.100.7"}


@pytest.mark.parametrize(
    ("hosts", "variables", "interface"),
    [
        (DEBIAN, {}, "ib0"),
        ({"head": "198.51.100.7"}, {}, "ib0"),
        ({**DEBIAN, "head": "203.0.113.7"}, {}, "eth0"),
        (DEBIAN, {"MASTER_ADDR": "me"}, "eth0"),
        (DEBIAN, {network.VARIABLE: "mine"}, "mine"),
        (DEBIAN, {"LOCAL_WORLD_SIZE": "4"}, None),
        (DEBIAN, {"MASTER_ADDR": "127.0.0.1"}, None),
        ({**DEBIAN, "me": "198.51.100.8"}, {}, None),
    ],
)
def test_gloo_is_kept_off_loopback_when_the_ranks_span_hosts(hosts, variables, interface, monkeypatch):
    def resolve(host, port):
        if host not in hosts:
            raise socket.gaierror
        return [(socket.AF_INET, 0, 0, "", (hosts[host], 0))]

    Path("routes").write_text(ROUTES)
    monkeypatch.setattr(network, "ROUTES", Path("routes"))
    monkeypatch.setattr(socket, "gethostname", lambda: "me")
    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    monkeypatch.setattr(os, "environ", {"WORLD_SIZE": "4", "LOCAL_WORLD_SIZE": "2", "MASTER_ADDR": "head", **variables})
    network.choose_interface()
    assert os.environ.get(network.VARIABLE) == interface


@pytest.fixture
def one_rank(monkeypatch):
    monkeypatch.setenv(network.VARIABLE, "lo")
    monkeypatch.setattr(dist, "rendezvous", lambda url: iter([(dist.HashStore(), 0, 1)]))
    yield
    if dist.is_initialized():
        dist.destroy_process_group()


def seconds_of(group):
    return group.host_group._get_backend(torch.device("cpu")).options._timeout.total_seconds()


def test_every_gloo_group_of_the_trainer_has_its_time_out(one_rank):
    joined = ranks.join("cpu", 77)
    assert seconds_of(joined) == seconds_of(joined.new_host_group().new_host_group()) == 77


def test_a_scripts_gloo_groups_have_the_time_out_of_its_own_group(one_rank):
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1, timeout=datetime.timedelta(0, 55))
    assert seconds_of(ranks.Ranks().new_host_group()) == 55


def test_ranks_that_cannot_connect_are_told_the_variable_that_cures_it(one_rank, monkeypatch):
    monkeypatch.setenv(network.VARIABLE, "absent0")
    with pytest.raises(RunError, match=r"listens on absent0. On each host, set GLOO_SOCKET_IFNAME"):
        ranks.join("cpu", 30)
    monkeypatch.setenv(network.VARIABLE, "lo")
    assert ranks.join("cpu", 30).host_group
