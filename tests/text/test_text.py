import os
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer as Backend
from tokenizers import decoders, models
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from jaxserve import InvalidRequestError, StartupError
from jaxserve.files.model_files import ModelFiles
from jaxserve.text.chat import ChatTemplate, read_template
from jaxserve.text.detokenizer import Detokenizer
from jaxserve.text.stops import StopMatcher, StopStrings
from jaxserve.text.tokenizer import Tokenizer
from tests.engines import REAL_MODEL
from tests.tiny_model import TEMPLATE, VOCAB_SIZE

TEXT = st.text(st.sampled_from("ab c\n🦜é漢"))
HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def byte_level(tiny_model):
    return Tokenizer(ModelFiles(tiny_model))


@pytest.fixture(scope="module")
def sentence_piece(tmp_path_factory):
    """Llama 2's kind: a mark for spaces, which is dropped at the start, and a token for each byte."""
    pieces = ["<s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "c", "▁a"]
    backend = Backend(models.BPE({piece: i for i, piece in enumerate(pieces)}, [("▁", "a")], byte_fallback=True))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    backend.decoder, folder = decoders.Sequence(steps), tmp_path_factory.mktemp("pieces")
    PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>").save_pretrained(folder)
    return Tokenizer(ModelFiles(str(folder)))


def streamed(tokenizer, prompt, tokens, skip=True):
    detokenizer = Detokenizer(tokenizer, prompt, skip_special_tokens=skip)
    return "".join(map(detokenizer.add, tokens)) + detokenizer.flush()


@settings(max_examples=300)
@given(tokens=st.lists(st.integers(0, VOCAB_SIZE - 1), max_size=30), skip=st.booleans())
def test_any_tokens_stream_to_the_text_that_they_decode_to(byte_level, tokens, skip):
    assert streamed(byte_level, [70], tokens, skip) == byte_level.decode(tokens, skip_special_tokens=skip)


@given(length=st.integers(25, 100), text=TEXT, junk=st.sampled_from(["\ufffd", "\udc80"]))
def test_text_after_a_long_run_of_broken_characters_is_whole(byte_level, length, text, junk):
    byte_ids = {byte_level.token_bytes(token): token for token in range(VOCAB_SIZE)}
    data = (junk * length + text).encode(errors="surrogateescape")
    assert streamed(byte_level, [70], [byte_ids[bytes([byte])] for byte in data]) == data.decode(errors="replace")


@given(prompt=TEXT, first=TEXT, second=TEXT)
def test_spaces_survive_at_the_prompts_end_and_around_special_tokens(sentence_piece, prompt, first, second):
    prompt_ids, before, after = (
        sentence_piece.encode(text.replace(" ", "▁")) for text in ("a" + prompt, first, second)
    )
    assert streamed(sentence_piece, prompt_ids, [*before, 0, *after]) == first + second


@given(text=TEXT)
def test_tokens_bytes_join_up_to_the_text(byte_level, sentence_piece, text):
    for tokenizer, spelt in (byte_level, text), (sentence_piece, text.replace(" ", "▁")):
        assert b"".join(map(tokenizer.token_bytes, tokenizer.encode(spelt))) == text.encode()


@settings(max_examples=500)
@given(
    pieces=st.lists(st.text("abc", max_size=4)),
    stops=st.lists(st.text("abc", min_size=1, max_size=5), min_size=1, max_size=3),
    include=st.booleans(),
)
def test_a_stop_is_found_in_the_same_place_however_the_text_is_cut(pieces, stops, include):
    matcher, sent, text = StopMatcher(StopStrings(stops), include_stop=include), "", "".join(pieces)
    for piece in pieces:
        sent += "" if matcher.matched else matcher.add(piece)
    expected = text
    for end in range(len(text) + 1):
        if found := [stop for stop in stops if text[:end].endswith(stop)]:
            expected = text[: end if include else end - max(map(len, found))]
            break
    assert sent + matcher.flush() == expected


@given(
    runs=st.lists(st.tuples(st.integers(1, 40), st.sampled_from(["", "", "x", "é"])), max_size=9),
    stops=st.lists(
        st.tuples(st.sampled_from(["", "x", "é"]), st.integers(1, 60), st.sampled_from(["", "x"])), min_size=1
    ),
    too_early=st.integers(0, 3),
)
def test_long_stops_that_nearly_match_are_found_and_held_back_exactly(runs, stops, too_early):
    stops = [before + "-" * length + after for before, length, after in stops]
    matcher, text, sent = StopMatcher(StopStrings(stops), include_stop=True), "", ""
    for place, (length, ending) in enumerate(runs):
        start, text = len(text), text + "-" * length + ending
        sent += matcher.add(text[start:], may_stop=place >= too_early)
        ends = [end for end in range(start + 1, len(text) + 1) if text[:end].endswith(tuple(stops))]
        if ends and place >= too_early:
            assert (sent, matcher.matched) == (text[: ends[0]], max(filter(sent.endswith, stops), key=len))
            return
        unfinished = (n for n in range(len(text)) if any(s.startswith(text[n:]) and s != text[n:] for s in stops))
        assert (sent, matcher.matched) == (text[: next(unfinished, None)], None)


def test_the_real_models_chat_prompt_is_the_one_that_transformers_builds():
    expected = AutoTokenizer.from_pretrained(REAL_MODEL)
    messages = [*HELLO, {"role": "assistant", "content": "Hi 🦜, I am"}]
    for _ in ("built", "from the cache"):
        tokenizer = Tokenizer(ModelFiles.find(REAL_MODEL))
        template = ChatTemplate(tokenizer.chat_template, tokenizer.special_tokens)
        for options in (
            {"add_generation_prompt": True},
            {"add_generation_prompt": False, "continue_final_message": True},
        ):
            tokens = tokenizer.encode(template.render(messages, **options), add_special_tokens=False)
            assert tokens == expected.apply_chat_template(messages, return_dict=False, **options)


def test_developer_messages_parts_and_tool_calls_take_the_shape_that_templates_expect():
    template = ChatTemplate("{% generation %}{{ messages | tojson }}{% endgeneration %}", {})
    messages = [
        {"role": "developer", "content": [{"type": "text", "text": "é"}, {"type": "text", "text": "<"}]},
        {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "f", "arguments": '{"x": 1}'}}]},
    ]
    assert template.render(messages) == (
        '[{"role": "system", "content": "é\\n<"}, '
        '{"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": {"x": 1}}}], "content": ""}]'
    )


@pytest.mark.parametrize(
    "source", ["{{ messages.__class__.__mro__ }}", "{{ messages.append(1) }}", "{{ raise_exception.__globals__.os }}"]
)
def test_a_template_cannot_leave_its_sandbox(source):
    with pytest.raises(InvalidRequestError, match="unsafe"):
        ChatTemplate(source, {}).render(HELLO)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_template_file_reads_the_same_however_it_was_saved(tmp_path, encoding):
    (tmp_path / "t").write_text(f"\n \n{TEMPLATE}\n\n\n\n", encoding=encoding, newline="\r\n")
    rendered = ChatTemplate(read_template(str(tmp_path / "t")), {}).render(HELLO)
    assert rendered == "<|start|>user\nHello<|end|>\n<|start|>assistant\n"


def test_a_misspelt_template_path_is_not_taken_for_a_template():
    with pytest.raises(StartupError, match="neither a file nor"):
        read_template("templates/chat.jinj")


def test_loading_a_tokenizer_without_torch_prints_nothing(tiny_model, tmp_path):
    script = (
        "import sys; sys.modules['torch'] = None\n"
        "from jaxserve.files.model_files import ModelFiles\n"
        "from jaxserve.text.tokenizer import Tokenizer\n"
        "assert Tokenizer(ModelFiles(sys.argv[1])).encode('fox')"
    )
    environment = os.environ | {"JAXSERVE_CACHE_DIR": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", script, tiny_model], env=environment, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
