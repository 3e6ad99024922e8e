"""`headrace serve` on loopback, with OpenAI's client. Its types, made from the specification, check replies."""

import contextlib
import http.client
import itertools
import json
import os
import random
import re
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import pytest
import transformers
from openai.types import Completion, ErrorObject, Model
from openai.types.chat import ChatCompletion, ChatCompletionChunk

import headrace
from support.chatting import ROLES, plain_answer, save_chat_model, serving, turns
from support.models import run_program

# The client marks /v1/completions as deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

KEY, CHAT, TEXT = "s3cret-key", "/v1/chat/completions", "/v1/completions"
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = save_chat_model(tmp_path_factory.mktemp("served"))
    limits = ["--max-queue", 12, "--max-body-size", "100KB", "--context", 2000]
    with serving(folder, folder / "log", "--budget", "400KB", "--api-key", KEY, *limits, key=KEY) as running:
        yield running


def send(server, path, body=None, method=None, **headers):
    """A connection whose reply has not been read. A dictionary gets the model's name."""
    connection = http.client.HTTPConnection("127.0.0.1", server.port, timeout=120)
    usual = {"Authorization": f"Bearer {KEY}", "Content-Type": "application/json"}
    data = json.dumps({"model": server.name} | body) if isinstance(body, dict) else body
    own = {name.replace("_", "-"): value for name, value in headers.items()}
    connection.request(method or ("GET" if body is None else "POST"), path, data, usual | own)
    return contextlib.closing(connection)


def call(*arguments, **options):
    with send(*arguments, **options) as connection:
        reply = connection.getresponse()
        return reply.status, reply.read().decode()


def checked(kind, text):
    """Strictly of the specification's types, and with no key that it lacks."""
    return kind.model_validate_json(text, strict=True, extra="forbid")


def refusal(*arguments, **options):
    status, text = call(*arguments, **options)
    error = json.loads(text)["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    return status, checked(ErrorObject, json.dumps(error))


def wait_for_answers(server, count):
    deadline = time.monotonic() + 60
    while json.loads(call(server, "/health")[1])["answers"] != count:
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_the_model_is_listed_and_no_other_is_loaded(server, tmp_path):
    assert [each.id for each in server.client.models.list()] == [server.name]
    assert checked(Model, call(server, f"/v1/models/{server.folder.name}")[1]).id == server.name
    with pytest.raises(openai.NotFoundError, match="has no model"):
        server.client.completions.create(model=str(save_chat_model(tmp_path)), prompt="w5")


def test_a_chat_gives_the_plain_models_tokens_streamed_or_not(server):
    messages = turns("w7 w8", "w9", "w10", system="w11")
    expected, body = plain_answer(server.folder, messages, 12), {"messages": messages, "max_tokens": 12}
    whole = checked(ChatCompletion, call(server, CHAT, body)[1])
    assert (whole.choices[0].message.content, whole.choices[0].finish_reason) == (expected, "length")
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens, whole.usage.total_tokens) == (10, 12, 22)
    *events, done, end = call(server, CHAT, body | {"stream": True, "stream_options": {"include_usage": True}})[
        1
    ].split("\n\n")
    *chunks, last = (checked(ChatCompletionChunk, each.removeprefix("data: ")) for each in events)
    assert (done, end, last.choices, last.usage.total_tokens) == ("data: [DONE]", "", [], 22)
    assert [each.choices[0].finish_reason for each in chunks] == [None] * (len(chunks) - 1) + ["length"]
    assert (chunks[0].choices[0].delta.role, len({each.id for each in chunks}), len(chunks) > 4) == (
        "assistant",
        1,
        True,
    )
    chunks = server.client.chat.completions.create(model=server.name, stream=True, **body)
    assert "".join(each.choices[0].delta.content or "" for each in chunks) == expected


def test_completions_take_texts_tokens_lists_and_stop_strings(server):
    first, second = (plain_answer(server.folder, text, 16) for text in ("w5 w6", "w9"))
    whole = checked(Completion, call(server, TEXT, {"prompt": ["w5 w6", "w9"]})[1])
    assert [(each.index, each.text) for each in whole.choices] == [(0, first), (1, second)]
    stop = f" {first.split()[3]} "
    chunks = list(server.client.completions.create(model=server.name, prompt=[5, 6], stop=[stop], stream=True))
    assert "".join(each.choices[0].text for each in chunks) == first.partition(stop)[0]
    assert chunks[-1].choices[0].finish_reason == "stop"


def test_overlapping_requests_each_get_what_generate_gives_with_their_own_options(server):
    model = headrace.load(server.folder)
    options = [{"temperature": 0.2 * n, "seed": n, "top_p": 1 - 0.05 * n} for n in range(6)]

    def ask(n):
        reply = server.client.chat.completions.create(
            model=server.name, messages=turns(f"w{n + 20}"), max_tokens=20 + n, n=2, **options[n]
        )
        return [each.message.content for each in reply.choices]

    for n, texts in enumerate(ThreadPoolExecutor(6).map(ask, range(6))):
        seeded = (options[n] | {"seed": n + choice} for choice in range(2))
        assert texts == [
            headrace.generate(model, [turns(f"w{n + 20}")], max_new_tokens=20 + n, **each)[0].text for each in seeded
        ]


def test_a_short_request_joins_a_long_one_and_follow_ups_keep_their_caches(server):
    def ask(chat):
        return server.client.chat.completions.create(model=server.name, messages=chat, max_tokens=5)

    questions = [" ".join(f"w{(n * step) % 280 + 5}" for n in range(1, 200)) for step in (1, 3, 7)]
    with send(server, TEXT, {"prompt": "w5", "max_tokens": 1990, "temperature": 1, "stream": True}) as long:
        reply = long.getresponse()
        chats = [turns(text, ask(turns(text)).choices[0].message.content, "w6") for text in questions]
        wait_for_answers(server, 1)
        reply.close()
    assert call(server, TEXT, {"prompt": [9] * 1500, "max_tokens": 1})[0] == 200  # It takes all the cache's memory.
    replies = [ask(chat) for chat in chats]
    assert [each.usage.prompt_tokens_details.cached_tokens for each in replies] == [205] * 3
    assert [each.choices[0].message.content for each in replies] == [plain_answer(server.folder, x, 5) for x in chats]
    wait_for_answers(server, 0)


HELLO = {"messages": turns("w5")}
PICTURE = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "file:///picture.png"}}]}]


@pytest.mark.parametrize(
    ("path", "body", "status", "parameter"),
    [
        *((CHAT, body, 400, None) for body in (b"", b"{", b"[]", b'"\xff"', b'{"a": "\\ud800"}', b"[" * 50_000)),
        (CHAT, {}, 400, "messages"),
        (CHAT, {"messages": []}, 400, "messages"),
        (CHAT, {"messages": [{"role": "king", "content": ""}]}, 400, "messages[0].role"),
        (CHAT, {"messages": [{"role": "user"}]}, 400, "messages[0].content"),
        (CHAT, {"messages": PICTURE}, 400, "messages[0].content[0].type"),
        (CHAT, {"messages": turns("w5 " * 2000)}, 400, "messages"),
        (CHAT, HELLO | {"max_tokens": 1998}, 400, "messages"),
        *(
            (CHAT, HELLO | {name: value}, 400, name)
            for name, value in [
                *(("model", None), ("temperature", "1"), ("temperature", 2.5), ("top_p", -1), ("max_tokens", 0)),
                *(
                    ("seed", 2**63),
                    ("n", 13),
                    ("stop", [""]),
                    ("stream", 1),
                    ("stream_options", {}),
                    ("logprobs", True),
                ),
                *(("frequency_penalty", 0.5), ("logit_bias", {"5": 1}), ("response_format", {"type": "json_object"})),
                *(("tools", TOOLS), ("tool_choice", "required"), ("min_p", 0.1)),
            ]
        ),
        *((TEXT, {"prompt": prompt}, 400, "prompt") for prompt in ("", [], [300], [-1], [1.5], [[5], []], None)),
        (TEXT, {"prompt": "w5", "echo": True}, 400, "echo"),
        (TEXT, {"prompt": "w5 " * 40_000}, 413, None),
        ("/v1/embeddings", {}, 404, None),
        ("/docs", None, 404, None),
        (CHAT, None, 405, None),
    ],
    ids=lambda value: str(value)[-40:],
)
def test_bad_requests_get_openais_error(path, body, status, parameter, server):
    found, error = refusal(server, path, body)
    assert (found, error.param, error.type) == (status, parameter, "invalid_request_error")


def test_pages_and_callers_without_the_key_are_refused_and_the_key_is_never_shown(server):
    assert refusal(server, CHAT, HELLO, Origin="http://page.example")[0] == 403
    assert refusal(server, CHAT, method="OPTIONS", Origin="null")[0] == 403
    assert refusal(server, "/v1/models", Sec_Fetch_Site="cross-site")[0] == 403
    assert refusal(server, CHAT, HELLO, Content_Type="text/plain")[0] == 415
    assert refusal(server, TEXT, iter([b" " * 60_000] * 2))[0] == 413
    for wrong in ("", f"Bearer {KEY}x", "Bearer \xe9"):
        assert refusal(server, "/v1/models", Authorization=wrong)[1].code == "invalid_api_key"
    assert call(server, "/health", Authorization="")[0] == 200
    assert KEY not in server.log.read_text() + Path(f"/proc/{server.process.pid}/cmdline").read_text()


@pytest.mark.parametrize("streams", [False, True])
def test_a_full_queue_refuses_and_a_client_that_leaves_frees_its_slots(streams, server):
    with send(server, TEXT, {"prompt": "w5", "max_tokens": 1990, "n": 12, "temperature": 1, "stream": streams}):
        wait_for_answers(server, 12)
        with pytest.raises(openai.RateLimitError):
            server.client.completions.create(model=server.name, prompt="w5")
    wait_for_answers(server, 0)
    assert server.client.completions.create(model=server.name, prompt="w5").choices[0].text == plain_answer(
        server.folder, "w5", 16
    )


def test_a_thousand_mixed_requests_leave_memory_flat(server):
    expected = plain_answer(server.folder, turns("w5"), 3)

    def one(number):
        chance = random.Random(number)
        prompt = [chance.randrange(300) for _ in range(chance.randrange(1, 60))]
        if number % 5 == 0:
            assert refusal(server, CHAT, json.dumps(HELLO)[: chance.randrange(40)].encode() + b" " * 50_000)[0] == 400
        elif number % 5 == 1:
            with send(server, TEXT, {"prompt": prompt, "max_tokens": 1000, "stream": number % 2 == 0}):
                time.sleep(chance.random() / 50)
        elif number % 5 == 2:
            assert expected in call(server, CHAT, HELLO | {"max_tokens": 3})[1]
        elif number % 25 == 3:
            with send(server, TEXT, b"{", Content_Length="90000"):
                pass
        else:
            body = {
                "prompt": prompt,
                "max_tokens": 3,
                "temperature": 1,
                "stop": f"w{number}",
                "stream": number % 2 == 0,
            }
            assert call(server, TEXT, body)[0] == 200

    def after(numbers):
        list(ThreadPoolExecutor(4).map(one, numbers))
        wait_for_answers(server, 0)
        folder = Path(f"/proc/{server.process.pid}")
        return int(re.search(r"RssAnon:\s*(\d+)", (folder / "status").read_text())[1]) << 10, len(
            list((folder / "fd").iterdir())
        )

    (memory, files), (later_memory, later_files) = after(range(200)), after(range(200, 1200))
    assert later_memory - memory < 5e6
    assert later_files <= files + 2
    assert server.log.read_text() == ""


def test_one_failing_request_leaves_the_others_and_sigterm_ends_all_cleanly(tmp_path):
    """The embedding of w7 is NaN, and the model never says that word."""
    model = transformers.AutoModelForCausalLM.from_pretrained(save_chat_model(tmp_path, suppress_tokens=[7]))
    model.model.embed_tokens.weight.data[7] = float("nan")
    model.save_pretrained(tmp_path)
    with serving(tmp_path, tmp_path / "log", "--budget", "400KB", "--system", "w9", "--max-new-tokens", 4) as server:
        assert refusal(server, "/v1/models", Host="page.example")[0] == 403
        stream = server.client.completions.create(model=server.name, prompt="w5", max_tokens=2000, stream=True)
        with pytest.raises(openai.InternalServerError, match="not numbers"):
            server.client.completions.create(model=server.name, prompt="w7", stream=True)
        assert plain_answer(tmp_path, turns("w5", system="w9"), 4) in call(server, CHAT, HELLO)[1]
        with (
            send(server, TEXT, {"prompt": "w6", "max_tokens": 2000}) as whole,
            send(server, TEXT, b"{", Content_Length="9"),
        ):
            wait_for_answers(server, 2)
            server.process.send_signal(signal.SIGTERM)
            assert whole.getresponse().status == 503
            with pytest.raises(openai.APIError, match="The server is ending"):
                list(stream)
            assert server.process.wait(30) == 0
    assert "Traceback" not in server.log.read_text()


def test_an_idle_server_ends_whichever_of_its_threads_takes_the_signal(tmp_path):
    with serving(save_chat_model(tmp_path), tmp_path / "log") as server:
        assert call(server, CHAT, HELLO)[0] == 200
        threads = [path.parent for path in Path(f"/proc/{server.process.pid}/task").glob("*/status")]
        willing = [int(each.name) for each in threads if re.search(r"SigBlk:\s0+\n", (each / "status").read_text())]
        os.kill(max(set(willing) - {server.process.pid}), signal.SIGTERM)  # Linux prefers the thread that is named.
        assert server.process.wait(30) == 0


GRAMMAR = {
    "start_anchor": "w289",
    "fields": {
        "tool_calls": {
            "open": "<do>",
            "close": "</do>",
            "repeats": True,
            "content": "json",
            "transform": {"function": "{content}"},
        },
        "content": {"close_pattern": r"\s*<end>", "content": "text"},
    },
}


@pytest.mark.parametrize("tags", [("<tool_call>", "</tool_call>"), ("<do>", "</do>")])
def test_tool_calls_come_back_and_go_into_the_next_prompt(tags, tmp_path):
    """After w289, which the template adds when it is given tools, the model's biases spell out one call."""
    template = ROLES + "{% for x in messages[1:2] %}{{ x.tool_calls[0].function.arguments.city }} {% endfor %}"
    template += "{% if tools %}w289{# " + tags[0] + " #}{% else %}w4{% endif %}"
    chain = [289, 288, 291, 290, 292, 293]
    biases = [[[before, token], 100.0] for before, token in itertools.pairwise(chain)]
    words = ['{"name": "weather", "arguments": {"city": "w77"}}']
    save_chat_model(tmp_path, template, words, [*tags, "<end>"], sequence_bias=biases, eos_token_id=293)
    settings = tmp_path / "tokenizer_config.json"
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"response_template": GRAMMAR}))
    with serving(tmp_path, tmp_path / "log") as server:
        body = HELLO | {"tools": TOOLS}
        whole = checked(ChatCompletion, call(server, CHAT, body)[1])
        with server.client.chat.completions.stream(model=server.name, **body) as stream:
            streamed = stream.get_final_completion()
        for (choice,) in (whole.choices, streamed.choices):
            (made,) = choice.message.tool_calls
            assert (choice.finish_reason, choice.message.content, made.function.name) == (
                "tool_calls",
                "w288",
                "weather",
            )
            assert json.loads(made.function.arguments) == {"city": "w77"}
        result = {"role": "tool", "tool_call_id": made.id, "content": "w8"}
        messages = [*turns("w5"), whole.choices[0].message, result]
        reply = server.client.chat.completions.create(
            model=server.name, messages=messages, tools=TOOLS, tool_choice="none", max_tokens=4
        )
        assert reply.choices[0].message.content == plain_answer(tmp_path, "w3 w5 w4 w288 w4 w8 w77 w4", 4)


def test_a_chat_of_no_stated_length_gets_half_of_the_context(server):
    """Texts that might each fill the context could not share a wave."""
    reply = json.loads(call(server, CHAT, HELLO)[1])
    assert (reply["usage"]["completion_tokens"], reply["choices"][0]["finish_reason"]) == (1000, "length")


def test_a_chat_of_no_stated_length_keeps_its_cache_with_longrope(tmp_path):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [2.0] * 8, "rope_theta": 1e4}
    sizes = {
        "hidden_size": 64,
        "intermediate_size": 64,
        "num_attention_heads": 4,
        "num_hidden_layers": 2,
        "vocab_size": 300,
    }
    config = transformers.Phi3Config(
        original_max_position_embeddings=64, rope_parameters=rope, pad_token_id=0, eos_token_id=None, **sizes
    )
    transformers.Phi3ForCausalLM(config).save_pretrained(save_chat_model(tmp_path))
    with serving(tmp_path, tmp_path / "log") as server:
        _, again = (json.loads(call(server, CHAT, HELLO)[1])["usage"] for _ in range(2))
        assert (again["total_tokens"], again["prompt_tokens_details"]["cached_tokens"]) == (64, 2)
        far_too_long = {"messages": turns("w5", "w6 " * 1_000_000, "w7")}
        assert "at least 4,096" in refusal(server, CHAT, far_too_long)[1].message


def test_mistakes_show_before_the_model_is_loaded():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        done = run_program("serve", "./absent", "--port", taken.getsockname()[1])
    assert (done.returncode, "Choose another --host or --port" in done.stderr) == (1, True)
    assert "API key is empty" in run_program("serve", "./absent", "--api-key", "").stderr


@pytest.mark.parametrize(
    ("options", "warns"),
    [
        (["--host", "0.0.0.0"], True),
        pytest.param(["--host", "0.0.0.0", "--api-key", KEY], False, marks=pytest.mark.exhaustive),
    ],
)
def test_opening_it_to_others_without_a_key_gets_a_warning(options, warns):
    """With no model, it never listens."""
    assert ("Anyone who can reach" in run_program("serve", "./absent", "--port", 0, *options).stderr) == warns
