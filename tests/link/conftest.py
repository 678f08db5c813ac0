from concurrent.futures import ThreadPoolExecutor

import pytest
import trustme
from linking import PROTOCOL
from servers import ClusterGroup, Tls

from tiered._store.link.connect import connect


@pytest.fixture
def link_to():
    links = []

    def link_to(url, **options):
        links.append(connect(url, {"protocol": PROTOCOL} | options))
        return links[-1]

    yield link_to
    for link in links:
        link.close()


@pytest.fixture
def threads():
    pool = ThreadPoolExecutor(16)
    yield pool
    pool.shutdown(wait=False)


@pytest.fixture(params=["asyncio", "trio"])
def backend(request):
    return request.param


@pytest.fixture(scope="session")
def tls(tmp_path_factory):
    """Files for a server at 127.0.0.1 that demands a client certificate."""
    folder, authority = tmp_path_factory.mktemp("tls"), trustme.CA()
    authority.cert_pem.write_to_path(ca := folder / "ca.pem")
    bundle = authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem
    bundle.write_to_path(both := folder / "both.pem")
    return Tls(both, both, ca, client_cert=both)


@pytest.fixture(scope="module")
def running_cluster():
    with ClusterGroup(password="secret", node_timeout=60) as cluster:
        yield cluster


@pytest.fixture
def cluster(running_cluster):
    yield running_cluster
    for server in running_cluster.servers:
        server.thaw()
        server.call("FLUSHALL")
        server.call("CONFIG", "RESETSTAT")
