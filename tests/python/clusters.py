"""A Ray cluster of two CPUs on this machine."""

import os
import signal
from contextlib import contextmanager
from unittest import mock


@contextmanager
def local_cluster():
    """Gives its address."""
    on_loopback = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    with mock.patch.dict(os.environ, on_loopback):
        import ray

        options = {"num_cpus": 2, "include_dashboard": False, "object_store_memory": 10**8}
        with ray.init("local", _node_ip_address="127.0.0.1", **options) as cluster:
            address = cluster.address_info["address"]
            assert address.startswith("127.0.0.1:")
            yield address


def kill_a_worker():
    import ray

    workers = list(ray._private.state.actors().values())
    assert len(workers) == 2
    os.kill(next(worker["Pid"] for worker in workers if worker["State"] == "ALIVE"), signal.SIGKILL)
