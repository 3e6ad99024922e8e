"""Which files are fetched for a GGUF model. The Hub is a mock on loopback."""

import pytest

import headrace
from headrace.loading.hub_gguf import locate_gguf
from support.gguf_families import inputs, make
from support.mock_hub import MockHub, files_of
from support.models import assert_agrees

NAME = "mill/wheel-GGUF"
WHOLE = "wheel-Q4_K_M.gguf"
PARTS = [f"Q8_0/wheel-{number:05}-of-00003.gguf" for number in (1, 2, 3)]
FILES = {name: name.encode() for name in ("README.md", WHOLE, "wheel-F16.gguf", *PARTS)}
CHOICES = f": {PARTS[0]}, wheel-F16.gguf, {WHOLE}."


@pytest.fixture
def hub(tmp_path, monkeypatch):
    hub = MockHub()
    hub.push(NAME, FILES)
    hub.replace_real_hub(monkeypatch, tmp_path / "cache")
    yield hub
    hub.close()


def refusal(function, *arguments, **options):
    with pytest.raises(headrace.CheckpointError) as caught:
        function(*arguments, **options)
    return str(caught.value)


def test_only_the_named_file_is_fetched_and_only_once(hub):
    path = locate_gguf(NAME, WHOLE)
    assert (path.read_bytes(), hub.downloaded()) == (FILES[WHOLE], {WHOLE})
    hub.requests.clear()
    assert (locate_gguf(NAME, WHOLE), hub.downloaded()) == (path, set())
    hub.requests.clear()
    assert (locate_gguf(NAME, WHOLE, local_files_only=True), hub.requests) == (path, [])
    assert "'wheel-F16.gguf' has not been downloaded" in refusal(
        locate_gguf, NAME, "wheel-F16.gguf", local_files_only=True
    )


@pytest.mark.parametrize(("file", "subfolder"), [(PARTS[0], None), (PARTS[2], None), (PARTS[0][5:], "Q8_0")])
def test_any_part_brings_the_others_and_gives_the_first(hub, file, subfolder):
    first = locate_gguf(NAME, file, subfolder=subfolder)
    assert hub.downloaded() == set(PARTS)
    assert first.read_bytes() == FILES[PARTS[0]]
    assert [path.read_bytes() for path in sorted(first.parent.iterdir())] == [FILES[part] for part in PARTS]
    assert locate_gguf(NAME, file, subfolder=subfolder, local_files_only=True) == first


def test_a_split_model_and_its_tokenizer_load_from_the_hub_and_then_from_the_cache(hub, tmp_path):
    (tmp_path / "repository" / "Q4").mkdir(parents=True)
    path, reference = make("llama", tmp_path / "repository" / "Q4", parts=2)
    hub.push(NAME, FILES | (parts := files_of(tmp_path / "repository")))
    for is_offline in (False, True):
        where = {"gguf_file": f"Q4/{path.name}", "local_files_only": is_offline}
        model = headrace.load(NAME, exact=True, **where)
        assert_agrees(model(**inputs(reference)).logits, reference(**inputs(reference)).logits)
        assert headrace.load_tokenizer(NAME, **where).encode(" the<|end|>") == [261, 2]
    assert hub.downloaded() == set(parts)


def test_a_download_that_was_cut_short_does_not_pass_for_complete(hub):
    locate_gguf(NAME, WHOLE)
    hub.fault = lambda method, file: 503 if file == PARTS[2] else None
    assert "HTTP 503" in refusal(locate_gguf, NAME, PARTS[0])
    assert f"'{PARTS[2]}' has not been downloaded" in refusal(locate_gguf, NAME, PARTS[0], local_files_only=True)
    hub.fault = lambda method, file: None
    hub.requests.clear()
    locate_gguf(NAME, PARTS[0])
    assert hub.downloaded() == {PARTS[2]}


def test_the_cache_serves_until_a_new_commit_is_complete(hub):
    old = locate_gguf(NAME, PARTS[0])
    hub.push(NAME, {part: b"new " + FILES[part] for part in PARTS})
    hub.fault = lambda method, file: 503 if file == PARTS[1] else None
    with pytest.warns(UserWarning, match="may be out of date"):
        assert locate_gguf(NAME, PARTS[0]) == old
    assert locate_gguf(NAME, PARTS[0], local_files_only=True) == old
    hub.fault = lambda method, file: None
    assert locate_gguf(NAME, PARTS[0]).read_bytes().startswith(b"new")


def test_a_revision_and_a_cache_of_ones_own(hub, tmp_path):
    hub.push(NAME, {WHOLE: b"draft"}, branch="draft")
    path = locate_gguf(NAME, WHOLE, revision="draft", cache_dir=tmp_path / "own")
    assert path.read_bytes() == b"draft"
    assert path.is_relative_to(tmp_path / "own")


def test_mistakes_are_explained_before_anything_is_fetched(hub):
    assert refusal(locate_gguf, NAME, "wheel-Q4.gguf").endswith(CHOICES)
    assert refusal(locate_gguf, NAME, WHOLE, subfolder="Q8_0").endswith(f": {PARTS[0][5:]}.")
    assert "Check the name" in refusal(locate_gguf, "mill/absent", WHOLE)
    for file in ("../wheel.gguf", "/wheel.gguf", "", 3):
        with pytest.raises(ValueError, match="gguf_file"):
            locate_gguf(NAME, file)
    hub.push(NAME, dict.fromkeys(PARTS[:2], b""))
    assert f"lacks '{PARTS[2]}'" in refusal(locate_gguf, NAME, PARTS[0])
    hub.push(NAME, {"model.safetensors": b""})
    assert "leave gguf_file out" in refusal(locate_gguf, NAME, WHOLE)
    assert not hub.downloaded()


@pytest.mark.parametrize("beside", [{}, {"config.json": b"{}"}])
def test_a_repository_of_gguf_files_asks_which_is_meant(hub, beside):
    hub.push(NAME, FILES | beside)
    assert refusal(headrace.load, NAME).endswith(f"gguf_file= or --gguf-file{CHOICES}")
    assert not hub.downloaded()


def test_the_list_of_files_is_bounded_and_stays_text(hub):
    hub.push(NAME, {f"\x1b[2J{number}.gguf": b"" for number in range(1000)})
    message = refusal(locate_gguf, NAME, WHOLE)
    assert message.endswith("and 960 more.")
    assert message.isprintable()


def test_a_local_folder(tmp_path):
    (tmp_path / "Q8_0").mkdir()
    for name, content in FILES.items():
        (tmp_path / name).write_bytes(content)
    assert locate_gguf(tmp_path, WHOLE) == tmp_path / WHOLE
    assert locate_gguf(str(tmp_path), PARTS[1][5:], subfolder="Q8_0") == tmp_path / PARTS[0]
    assert refusal(locate_gguf, tmp_path, "wheel.gguf").endswith(CHOICES)
    assert "is not a folder" in refusal(locate_gguf, tmp_path / WHOLE, WHOLE)
    assert "does not exist" in refusal(locate_gguf, tmp_path / "absent", WHOLE)
