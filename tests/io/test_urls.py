import pytest
from oracles import CASES

import workflow
from workflow.io.urls import scrubbed, shown, without_credentials


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("s3://id:se/cret@bucket/a.zarr", "s3://bucket/a.zarr"),
        ("s3://id:123/abc@bucket/a.zarr", "s3://bucket/a.zarr"),
        ("http://me:1234567/abc@host/a", "http://host/a"),
        ("http://me@corp:p@ss@host/a", "http://host/a"),
        ("http://me@corp:se/cret@host/a", "http://host/a"),
        ("http://me:se?cret@host/a?sig=1", "http://host/a"),
        ("https://token@host:443/a", "https://host:443/a"),
        ("http://me:word@host:80/a", "http://host:80/a"),
        ("http://host/a@2x/b?anything", "http://host/a@2x/b"),
        ("http://host:80/a.json.gz?id=me@corp&s=1", "http://host:80/a.json.gz"),
        ("http://[::1]:80/a@2x?s=1", "http://[::1]:80/a@2x"),
        ("s3://bucket/why?/a.zarr", "s3://bucket/why?/a.zarr"),
        ("s3://bucket/a?year=2017.zarr", "s3://bucket/a?year=2017.zarr"),
        ("memory://a?.json", "memory://a?.json"),
        ("az://box/a?sv=2020&sig=abc", "az://box/a"),
        ("zip://a?.json::https://me:word@host/a.zip?s=1", "zip://a?.json::https://host/a.zip"),
        ("zip://in::http://me:word@host:80/a.zip?x=1", "zip://in::http://host:80/a.zip"),
        ("zip://in::s3://id:se/cret@bucket/a?.zip", "zip://in::s3://bucket/a?.zip"),
        ("cache::dav://host/a?jwt=word", "cache::dav://host/a"),
        ("ftp://host/a?pwd=word", "ftp://host/a"),
        ("s3://bucket/a?year=1&Signature=word", "s3://bucket/a"),
        ("folder/a:b@c?key=1", "folder/a:b@c?key=1"),
    ],
)
def test_credentials_go_and_the_rest_stays(url, expected):
    assert shown(url) == without_credentials(url) == expected


@pytest.mark.parametrize(
    "login", ["me:123/abc", "me:1/2/3", "me@corp:80/abc", "me:123?abc", "me:1/a?b", "me:a@b/c"]
)
def test_messages_hide_what_may_be_a_password(login):
    assert shown(f"http://{login}@host/a?sig=1") == "http://…host/a"


def test_a_kept_url_keeps_its_port():
    assert without_credentials("http://host:80/a@2x/b?token=1") == "http://host:80/a@2x/b"


def test_a_librarys_message_is_scrubbed():
    options = {"client_kwargs": {"aws_secret_access_key": "s3cr3t"}, "region": "north", "key": ""}
    assert scrubbed("name:word1 s3cr3t north", "s3://name:word1@b", options) == "***:*** *** north"
    url = "http://name:12/word@host/a"
    assert scrubbed(f"No host name:12 in 12 s: {url}", url, {}) == (
        "No host ***:*** in 12 s: http://…host/a"
    )
    assert scrubbed("s3://b/why?/a is gone", "s3://b/why?/a", {}) == "s3://b/why?/a is gone"


def test_what_may_be_a_password_never_reaches_a_store(tmp_path):
    with pytest.raises(workflow.InputError, match="a port, or a password") as refusal:
        workflow.run(CASES / "clean.json", tmp_path / "out", "http://127.0.0.1:1/word@host/a")
    assert "word@" not in str(refusal.value)
    assert not (tmp_path / "out").exists()
