import pytest
import redis
from hypothesis import given
from hypothesis import strategies as st
from linking import output_of, send, start_program, subscribe

from tiered._base.call import Unavailable
from tiered._shared.link import resp


@pytest.fixture(params=["hiredis", "python"])
def parser(request, monkeypatch):
    if request.param == "python":
        monkeypatch.setattr(resp, "new_reader", resp.PythonReader)
        monkeypatch.setattr(resp, "pack", resp.python_pack)


@pytest.mark.parametrize("protocol", [2, 3])
def test_replies_and_messages_are_raw_and_alike(server, link_to, parser, protocol):
    link = link_to(server.url, protocol=protocol, decode_responses=True)
    value = b"\r\n\xff\0" * 100_000
    *replies, info, unknown, wrong = send(
        link,
        ("SET", "é", value),
        ("MGET", "é", "absent"),
        ("EVAL", "return {-1, false, {'', {}}}", 0),
        ("INFO", "server"),
        ("EVALSHA", "0" * 40, 0),
        ("LLEN", "é"),
    )
    assert replies == [b"OK", [value, None], [-1, None, [b"", []]]]
    assert info.startswith(b"# Server")
    assert str(unknown).startswith("NOSCRIPT")
    assert isinstance(wrong, redis.ResponseError)
    assert str(wrong).startswith("WRONGTYPE")

    subscription = subscribe(link)
    assert send(link, ("PUBLISH", "news", value), ("PUBLISH", "news", "")) == [1, 1]
    assert [subscription.receive(), subscription.receive()] == [value, b""]
    server.kill()
    with pytest.raises(Unavailable):
        subscription.receive()


def test_it_runs_where_hiredis_is_missing(server, tmp_path, monkeypatch):
    (tmp_path / "hiredis.py").write_text("raise ImportError")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    source = "print(send(link, ('ECHO', 1)), 'hiredis' in sys.modules); link.close()"
    assert output_of(start_program(source, server.url)) == "[b'1'] False"


@given(st.lists(st.binary() | st.text() | st.integers(), min_size=1), st.integers(1, 9))
def test_the_python_format_is_hirediss_however_it_is_cut_up(words, step):
    packed = resp.python_pack(tuple(words))
    assert packed == resp.pack(tuple(words))
    ours, theirs = resp.PythonReader(Exception), resp.new_reader(Exception)
    for start in range(0, len(packed), step):
        piece = bytearray(packed[start : start + step])
        ours.feed(piece, 0, len(piece))
        theirs.feed(piece, 0, len(piece))
        assert ours.gets() == theirs.gets()


def test_an_empty_batch_needs_no_server(server, link_to):
    server.kill()
    link = link_to(server.url)
    assert send(link) == []
    assert link.group([b"a", b"b"]) == [[0, 1]]
