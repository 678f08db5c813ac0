"""What the members of a Sentinel group and of a Cluster have in common."""

from collections.abc import Mapping

from tiered._rig.server import RedisServer, quoted
from tiered._rig.waiting import wait_until


def replicable_server(config: Mapping[str, object] | None, password: str | None) -> RedisServer:
    """A server, not yet started, that is quick to become a primary or a replica."""
    own: dict[str, object] = {"repl-diskless-sync-delay": 0, "hz": 50}
    if password:
        own["masterauth"] = quoted(password)
    return RedisServer({**own, **(config or {})}, password=password)


def wait_for_copy(primary: RedisServer, replica: RedisServer) -> None:
    """Wait until `replica` follows `primary` and has all that it acknowledged so far."""
    offset = int(primary.info()["master_repl_offset"])

    def copied() -> bool:
        info = replica.info()
        return (
            info.get("master_port") == str(primary.port)
            and info["master_link_status"] == "up"
            and int(info["slave_repl_offset"]) >= offset
        )

    wait_until(copied, f"{replica} to catch up with {primary}")
