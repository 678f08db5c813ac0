"""A local Redis behind the rules of a hosted service."""

import re
import select
import socket
import threading
from contextlib import ExitStack, suppress

import hiredis
from redis.crc import key_slot

from tiered._rig.proxy import hang_up


def refusal(text):
    return [b"EVAL", b"return {err = ARGV[1]}", b"0", text]


def keys_of(words):
    if words[0] in (b"EVAL", b"EVALSHA"):
        return words[3 : 3 + int(words[2])]
    return words[1:] if words[0] == b"MGET" else words[1:2]


def sharded(words):
    keys = keys_of(words)
    for key in keys:
        if key_slot(key) != key_slot(keys[0]):
            named = b"(first-key='%b', violating-key='%b')" % (keys[0], key)
            return refusal(b"CROSSSLOT Keys in request don't hash to the same slot " + named)
    return words


def scripts_without(*commands):
    names = re.compile(b"|".join(b"'%b'" % command.encode() for command in commands))

    def rule(words):
        return (
            [words[0], names.sub(b"'NONE'", words[1]), *words[2:]] if words[0] == b"EVAL" else words
        )

    return rule


class Service:
    """Passes each command through `rule`, which a test may replace."""

    def __init__(self, server, rule):
        self.rule, self._server, self._sockets = rule, server, []
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"redis://127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for each in (self._listener, *self._sockets):
            hang_up(each)
            each.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                self._sockets.append(near := self._listener.accept()[0])
                try:
                    far = socket.create_connection((self._server.host, self._server.port))
                except OSError:
                    hang_up(near)
                    continue
                self._sockets.append(far)
                for ends in ((near, far, hiredis.Reader()), (far, near, None)):
                    ends[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._pump, args=ends, daemon=True).start()

    def _pump(self, source, sink, reader):
        with suppress(OSError):
            while data := source.recv(1 << 16):
                if reader:
                    reader.feed(data)
                    commands = map(self.rule, iter(reader.gets, False))
                    data = b"".join(hiredis.pack_command(tuple(words)) for words in commands)
                sink.sendall(data)
        hang_up(source)
        hang_up(sink)


class Shards(Service):
    """Looks like one server, routes to two, and greets by itself. The first has the log.

    A command for a dead shard gets `error`, or with None, waits for it.
    """

    def __init__(self, *servers, error=b"-ERR upstream failure\r\n"):
        self.servers, self.error = servers, error
        self._greetings = {(b"INFO", b"replication"): b"$11\r\nrole:master\r\n"}
        super().__init__(servers[0], sharded)

    def shard_of(self, key):
        return self.servers[(key_slot(key) - key_slot(b"tiered")) % 2]

    def _accept(self):
        with suppress(OSError):
            while True:
                self._sockets.append(near := self._listener.accept()[0])
                near.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                threading.Thread(target=self._serve, args=(near,), daemon=True).start()

    def _serve(self, near):
        reader, fars, hello = hiredis.Reader(), {}, None
        with suppress(OSError), ExitStack() as opened:
            while data := near.recv(1 << 16):
                reader.feed(data)
                for words in map(tuple, map(self.rule, iter(reader.gets, False))):
                    greets, hello = words[0] in (b"HELLO", b"INFO"), hello or words
                    if greets and words in self._greetings:
                        near.sendall(self._greetings[words])
                        continue
                    keyed = keys_of(words) and not greets and words[0] != b"SUBSCRIBE"
                    server = self.shard_of(keys_of(words)[0]) if keyed else self.servers[0]
                    while True:
                        try:
                            if server not in fars:
                                far = socket.create_connection((server.host, server.port))
                                _ask(opened.enter_context(far), hello)
                                fars[server] = far
                            reply = _ask(fars[server], words)
                            break
                        except OSError:
                            fars.pop(server, None)
                            if reply := self.error:
                                break
                            if near in select.select([near], [], [], 0.02)[0]:
                                return
                    if greets:
                        self._greetings[words] = reply
                    near.sendall(reply)
                    if words[0] == b"SUBSCRIBE" and server in fars:
                        self._sockets.append(far := fars[server])
                        threading.Thread(target=self._pump, args=(far, near, None)).start()
                        self._pump(near, far, None)
        hang_up(near)


def _ask(far, words):
    far.sendall(hiredis.pack_command(words))
    reader, reply = hiredis.Reader(notEnoughData=...), b""
    while reader.gets() is ...:
        if not (data := far.recv(1 << 16)):
            raise ConnectionResetError
        reader.feed(data)
        reply += data
    return reply
