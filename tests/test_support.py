"""The helpers whose faults would show only as other tests that fail now and then."""

import socket

import pytest
from support import servers


def test_a_port_is_given_once_and_is_none_that_the_kernel_or_another_process_takes():
    ports = [servers.free_port() for _ in range(120)]
    assert len(set(ports)) == len(ports) and max(ports) < 32768
    another_process = servers._own_ports()
    assert next(another_process) // 100 not in {port // 100 for port in ports}


def test_a_port_in_use_is_passed_over(monkeypatch):
    taken, free = servers.free_port(), servers.free_port()
    monkeypatch.setattr(servers, "_ports", iter([taken, free]))
    with socket.create_server(("127.0.0.1", taken)):
        assert servers.free_port() == free


def test_a_cluster_that_fails_to_start_says_why_and_stops_its_nodes(tmp_path_factory, monkeypatch):
    servers.require_redis()
    stopped, stop = [], servers.Server.stop
    monkeypatch.setattr(servers.Server, "stop", lambda server: stopped.append(server.port) or stop(server))
    buses, nodes = ([servers.free_port() for _ in range(3)] for _ in range(2))
    monkeypatch.setattr(servers, "free_port", iter([*buses, *nodes[:2], nodes[0]]).__next__)
    with pytest.raises(AssertionError, match="already in use"):
        servers.Cluster(tmp_path_factory.mktemp("r"))
    assert sorted(stopped) == sorted([*nodes[:2], nodes[0]])
