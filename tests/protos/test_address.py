import pytest

from ringfold_protos.address import Address


@pytest.mark.parametrize(
    ("text", "host", "port"),
    [
        ("node-1.cluster", "node-1.cluster", 7470),
        (" 127.0.0.1:80\n", "127.0.0.1", 80),
        ("[::1]:81", "::1", 81),
        ("[::1]", "::1", 7470),
        ("::1", "::1", 7470),
    ],
)
def test_addresses_are_read_and_written_back(text, host, port):
    assert Address.parse(text) == Address.parse(str(Address(host, port))) == Address(host, port)


@pytest.mark.parametrize(
    "text",
    ["", ":80", "a:", "a:b", "a:70000", "a:-1", "http://a:1", "a b", "[::1", "1.2.3", "a..b"],
)
def test_anything_else_is_refused(text):
    with pytest.raises(ValueError, match="not an address"):
        Address.parse(text)
