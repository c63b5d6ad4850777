import shlex

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stepwatch.system.secrets import mask_arguments


@pytest.mark.parametrize(
    ("command", "masked"),
    [
        ("--token abc --lr 1", "--token *** --lr 1"),
        ("--hub_token=abc", "--hub_token=***"),
        ("--wandb-api-key abc --apiKey=abc", "--wandb-api-key *** --apiKey=***"),
        ("--db-password 'two words'", "--db-password ***"),
        ("--password -starts-with-a-dash", "--password ***"),
        (
            "env HF_TOKEN=abc AWS_SECRET_ACCESS_KEY=a/b",
            "env HF_TOKEN=*** AWS_SECRET_ACCESS_KEY=***",
        ),
        ("+logger.api_key=abc", "+logger.api_key=***"),
        ("postgres://ann:p@ss@db/x", "postgres://***@db/x"),
        ("'https://h/f?a=1&sig=abc&b=2'", "'https://h/f?a=1&sig=***&b=2'"),
        ("'TOKEN=abc python t.py --secret xyz -n 2'", "TOKEN=***"),
        ("'cd x; TOKEN=abc t.py --secret xyz -n 2'", "'cd x; TOKEN=*** t.py --secret *** -n 2'"),
        ("""'{"password": "a b", "lr": 1}'""", """'{"password": ***, "lr": 1}'"""),
        ("'Authorization: Bearer abc'", "'Authorization: ***'"),
        ("--login hf_" + "aB1" * 12, "--login ***"),
        ("--x=sk-" + "aB1" * 12, "--x=***"),
        ("--label-studio-token a --text-api-key=b", "--label-studio-token *** --text-api-key=***"),
        ("wandb.api_key abc --set HF_TOKEN abc", "wandb.api_key *** --set HF_TOKEN ***"),
        ("--api-keys a --access-key-id b", "--api-keys *** --access-key-id ***"),
        ("s3://ann:a/b@bucket/x", "s3://***@bucket/x"),
        ("https://hooks.slack.com/services/T/B/x", "https://hooks.slack.com/***"),
        (f"https://chat.example/in/bot1:{'aB1' * 8}/send", "https://chat.example/in/***/send"),
        (f"'exceeded with url: /in/{'aB1' * 8} (Caused'", "'exceeded with url: /in/*** (Caused'"),
        ("--wandb " + "0a" * 20, "--wandb ***"),
    ],
)
def test_secrets_are_masked(command, masked):
    assert mask_arguments(shlex.split(command)) == shlex.split(masked)


@pytest.mark.parametrize(
    "command",
    [
        "--tokenizer gpt2 --max-tokens 512 --max_new_token=5 --pad-token '<pad>'",
        "--use-auth-token train.py --key-frames 8 --first-pass 3 --eos-token-id 2",
        "--revision " + "0a" * 20,
        f"https://example.org/Llama-3.1-8B-Instruct/resolve/{'0a' * 20}/model.bin",
        "--keyframes 3 --passes 2 --author ann --token-file ~/.token",
        "/data/0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a/train.bin https://example.org/a@b",
    ],
)
def test_settings_are_kept(command):
    assert mask_arguments(shlex.split(command)) == shlex.split(command)


@given(
    st.lists(st.text(max_size=30), max_size=4),
    st.sampled_from(["--token {}", "--password={}", "-c 'run --api-key {} now'", "s3://a:{}@b"]),
    st.from_regex(r"Z[A-Za-z0-9_!%-]{7,20}", fullmatch=True),
)
def test_a_secret_is_masked_among_any_arguments(others, form, secret):
    masked = mask_arguments([*others, *shlex.split(form.format(secret)), *others])
    assert secret not in " ".join(masked)
