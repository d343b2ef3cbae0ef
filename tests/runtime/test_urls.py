from harness.runtime import urls


def test_a_command_is_recorded_without_its_secrets_and_with_all_else(monkeypatch):
    monkeypatch.setenv("HUB_TOKEN", "from-the-environment")
    plain = ["--pad-token", "<pad>", "--max-tokens=5", "--tokenizer", "gpt2", "model.token=${oc.env:HF_TOKEN}"]
    secret = ["--api-key", "a", "--hf_token=b", "db.password=c", "https://me:d@host/x?sig=e", "x=from-the-environment"]
    hidden = ["--api-key", "***", "--hf_token=***", "db.password=***", "https://host/x", "x=***"]
    assert urls.without_secrets([*plain, *secret]) == [*plain, *hidden]
