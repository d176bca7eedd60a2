import inspect
import re
import shlex
from dataclasses import asdict, fields, replace
from pathlib import Path

import pytest

from jaxserve import LLM, AsyncEngineArgs, StartupError
from jaxserve.cli import build_parser, flags, main
from jaxserve.cli.flags import engine_args, given_options, server_command
from jaxserve.config import EngineArgs, ServerArgs, engine, vllm
from jaxserve.config.vllm import RULES, as_flag, translate
from jaxserve.config.vllm_table import RENAMED

HERE = Path(__file__).parent
CARD_LINES = [line for line in (HERE / "model_card_lines.txt").read_text().splitlines() if line.startswith("vllm ")]
DECLARED = {field.name for declaration in (EngineArgs, ServerArgs) for field in fields(declaration)}
YARN = {"rope_type": "yarn", "factor": 4.0}


@pytest.fixture
def notices(monkeypatch):
    logged = []
    for module in flags, vllm, engine:
        monkeypatch.setattr(module.logger, "warning", lambda message, *values: logged.append(message % values))
    return logged


def serve(line):
    parsed = build_parser().parse_args(["serve", *shlex.split(line)])
    return engine_args(parsed), ServerArgs(**given_options(parsed, ServerArgs))


def refusal(line, capsys):
    try:
        assert main(shlex.split(line)) == 1
    except SystemExit as exit:
        assert exit.code == 2
    [message] = capsys.readouterr().err.splitlines()
    return message


@pytest.mark.parametrize("line", CARD_LINES, ids=lambda line: line.split()[2])
def test_each_flag_on_a_model_cards_line_is_either_used_or_gets_a_notice(line, notices):
    args, server = serve(line.removeprefix("vllm serve "))
    assert args.model == line.split()[2]
    options = asdict(args) | asdict(server) | (args.hf_overrides or {})
    for name in re.findall(r" --(?:no-)?([\w-]+)", line):
        is_noticed = any(notice.startswith(as_flag(name)) for notice in notices)
        keyword = name.replace("-", "_")
        assert is_noticed or options[keyword if keyword in options else RENAMED[keyword]] is not None


@pytest.mark.parametrize(
    ("line", "options"),
    [
        (
            """-tp 2 --max_model_len=8K --no-enable-prefix-caching --dtype half --block-size 32""",
            {
                "tensor_parallel_size": 2,
                "max_model_len": 8192,
                "enable_prefix_caching": False,
                "dtype": "half",
                "block_size": 32,
            },
        ),
        ("--max-model-len 25.6k --kv-cache-memory-bytes 1G", {"max_model_len": 25600, "kv_cache_memory_bytes": 2**30}),
        ("--max-model-len auto -q None", {"max_model_len": -1}),
        ("--max-model-len -1", {"max_model_len": -1}),
        ("-n 2 -r 1 -tp 2", {"nnodes": 2, "node_rank": 1, "tensor_parallel_size": 2}),
        ("--task embedding", {"convert": "embed"}),
        ("--task score --runner pooling", {"runner": "pooling"}),
        (
            """--override-pooler-config '{"seq_pooling_type": "MEAN", "normalize": false, "task": "embed"}'""",
            {"pooler_config": {"pooling_type": "MEAN", "use_activation": False}, "convert": "embed"},
        ),
        ("--device-memory-utilization 0.5", {"gpu_memory_utilization": 0.5}),
        (
            """--rope-scaling '{"rope_type": "yarn", "factor": 4.0}' --hf-overrides '{"a": [true]}' --rope-theta 1e6""",
            {"hf_overrides": {"a": [True], "rope_scaling": YARN, "rope_theta": 1e6}},
        ),
        (
            "--hf_overrides.rope_scaling.rope_type yarn --hf-overrides.rope_scaling.factor=4.0 --hf-overrides.b+ x,y",
            {"hf_overrides": {"rope_scaling": YARN, "b": ["x", "y"]}},
        ),
        *(
            (line, {"speculative_config": {"method": "ngram", "num_speculative_tokens": 3}})
            for line in [
                "--speculative-config.method ngram -sc.num_speculative_tokens=3",
                """--spec-tokens 3 --speculative-config '{"method": "ngram"}'""",
                "--speculative-model [ngram] --num-speculative-tokens 3",
            ]
        ),
    ],
)
def test_vllms_spellings_become_ours_without_a_notice_and_pass_on_unchanged(line, options, notices):
    expected = EngineArgs("a_b", **options)
    assert serve(f"a_b {line}")[0] == expected
    model, passed_on = server_command(build_parser().parse_args(["chaos", *shlex.split(line), "a_b"]))
    assert serve(shlex.join(["--model", model, *passed_on]))[0] == expected
    assert notices == []


@pytest.mark.parametrize(
    "line",
    [
        "--max-seq-len-to-capture 8192",
        "--no-enable-chunked-prefill",
        "--distributed-executor-backend ray",
        "--distributed_executor_backend=mp",
        "-pp 1",
        "-O3",
        "-cc.mode 0",
        "--hf-token --seed 0",
        "--load-format mistral",
        "--attention-backend FLASH_ATTN",
        "--block-size 128",
        "--max-lora-rank 64",
        "--cuda-graph-sizes 1 2 --seed 0",
        """--structured-outputs-config '{"backend": "xgrammar"}'""",
    ],
)
def test_a_flag_with_no_meaning_here_changes_nothing_and_gets_one_notice(line, notices):
    args, server = serve(f"{line} m")
    assert (replace(args, seed=None), server) == (EngineArgs("m"), ServerArgs())
    assert len(notices) == 1 and "no effect" in notices[0] and "\n" not in notices[0]


def test_every_flag_in_the_table_has_its_fate_unless_it_is_declared():
    parser = build_parser()
    for name, rule in RULES.items():
        if name in DECLARED or not rule.reason or name.startswith("speculative_config."):
            continue
        words = ["serve", "m", as_flag(name), *["x"] * bool(rule.takes or "." in name)]
        if rule.is_refused:
            with pytest.raises(StartupError, match=f"^{as_flag(name)}.* is not supported"):
                parser.parse_args(words)
        else:
            assert parser.parse_args(words).notices == [f"{as_flag(name)} has no effect. {rule.reason}"]
    assert translate({"uds": "x", "rope_theta": 2}, {"uds", "rope_theta"}) == ({"uds": "x", "rope_theta": 2}, [])


def test_the_servers_options_take_vllms_forms(notices):
    assert serve("""m --allowed-origins '["*"]'""")[1].allowed_origins == ["*"]
    args, server = serve(
        """m --lora-modules '{"name": "a", "path": "/p"}' b=/q --served-model-name '["x", "y"]' --tensor-parallel 2
        --structured-outputs-config.reasoning_parser qwen3"""
    )
    assert (server.lora_modules, server.served_model_name) == (["a=/p", "b=/q"], ["x", "y"])
    assert (server.reasoning_parser, args.tensor_parallel_size) == ("qwen3", 2)
    assert notices == ["--tensor-parallel is taken as --tensor-parallel-size."]


def test_vllms_environment_variables_are_not_ignored_in_silence(monkeypatch, notices):
    monkeypatch.setenv("VLLM_API_KEY", "secret")
    monkeypatch.setenv("VLLM_ALLOW_LONG_MAX_MODEL_LEN", "1")
    serve("m")
    assert len(notices) == 1 and notices[0].endswith("and not VLLM_ALLOW_LONG_MAX_MODEL_LEN.")
    monkeypatch.setenv("VLLM_ATTENTION_BACKEND", "DUAL_CHUNK_FLASH_ATTN")
    with pytest.raises(StartupError, match="dual chunk"):
        serve("m")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("serve m -pp 2", "--pipeline-parallel-size is not supported. A model is split by"),
        ("serve m --task reward", "convert must be one of"),
        ("serve m --hf-token hf_secret", "comes from HF_TOKEN"),
        ("serve m --revision a --tokenizer-revision b", "come from the model's revision"),
        ("""serve m --override-pooler-config '{"pooling_type": "ALL"}'""", "pooling_type"),
        ("""serve m --pooler-config '{"enable_chunked_processing": true}'""", "not pooled in chunks"),
        ("serve m --structured-outputs-config.disable_any_whitespace true", "Each request sets this"),
        ("serve m --kv-cache-dtype fp8_e5m2", "must be one of"),
        ("serve m --dtype bflaot16", "Did you mean bfloat16?"),
        ("serve m --tensor-paralel-size 2", "Did you mean --tensor-parallel-size?"),
        ("serve m --enforce-eagre", "Did you mean --enforce-eager?"),
        ("serve m --tp 2", "Did you mean -tp?"),
        ("serve m --max 2", "--max is not an option. See jaxserve serve --help."),
        ("serve m --max-model-len lots", "must be an integer"),
        ("serve m --port.x 1", "port must be int"),
        ("serve m --hf-overrides.a 1 --hf-overrides.a.b 2", "a is 1 and not a JSON object"),
        ("bench serve --num-promtps 2", "Did you mean --num-prompts?"),
        ("sevre m", "Did you mean serve?"),
    ],
)
def test_what_is_unsupported_or_misspelt_is_refused_in_one_line(line, message, capsys):
    printed = refusal(line, capsys)
    assert message in printed and "secret" not in printed


CONFIG = """\
# As vLLM's recipes write it.
model: from/file
port: 1234
kv-cache-dtype: fp8
compilation-config: '{"pass_config": {"enable_noop": true}}'
async_scheduling: False
no-enable-prefix-caching: true
max-num-batched-tokens: 8K
api-key: 0123
revision: 1e10
download-dir:
served-model-name: [1.10, -b]
hf-overrides:
  rope_scaling: {rope_type: yarn, factor: 2.0}
"""


@pytest.mark.parametrize(
    "content",
    [CONFIG.encode(), CONFIG.replace("\n", " \r\n\r\n").encode("utf-8-sig"), CONFIG.encode("utf-16")],
    ids=len,
)
def test_a_config_file_gives_options_and_the_command_line_wins(content, tmp_path, notices):
    (path := tmp_path / "config.yaml").write_bytes(content)
    args, server = serve(f"--port 1 --config {path} m --hf-overrides.rope_scaling.factor 4.0")
    assert server == ServerArgs(port=1, api_key=["0123"], served_model_name=["1.10", "-b"])
    assert args == EngineArgs(
        "m",
        revision="1e10",
        kv_cache_dtype="fp8",
        async_scheduling=False,
        enable_prefix_caching=False,
        max_num_batched_tokens=8192,
        hf_overrides={"rope_scaling": YARN},
    )
    assert len(notices) == 1 and serve(f"--config={path}")[0].model == "from/file"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "cannot be read: No such file"),
        (b"port: 1\nmax-model-lem: 2\n", "line 2: --max-model-lem is not an option. Did you mean --max-model-len?"),
        (b"port: 1\n\tseed: 2\n", "line 2, is not valid YAML"),
        (b"enable-lora: maybe\n", "line 1: enable-lora must be true or false"),
        (b"- port\n", "must hold a line such as"),
        (b"config: other.yaml\n", "not an option that a file can set"),
        (b"model: caf\xe9\n", "not text in UTF-8"),
        (b"hf-overrides: &a {b: *a}\n", "Circular"),
        (b"hf-overrides: {a: !!python/name:os.getcwd }\n", "is not valid YAML"),
        (b"pipeline-parallel-size: 2\n", "is not supported"),
    ],
)
def test_a_faulty_config_file_gets_one_line(content, message, tmp_path, capsys):
    if content:
        (tmp_path / "c.yaml").write_bytes(content)
    assert message in refusal(f"serve m --config {tmp_path}/c.yaml", capsys)


@pytest.mark.parametrize("declaration", [EngineArgs, AsyncEngineArgs])
def test_keywords_follow_the_same_table_and_a_copy_repeats_no_notice(declaration, notices):
    overrides, unset = {"a": 1}, dict.fromkeys(["tokenizer_revision", "enable_prefix_caching", "block_size"])
    args = declaration(model="m", trust_remote_code=True, hf_overrides=overrides, rope_scaling=YARN, **unset)
    assert replace(args) == args == declaration("m", hf_overrides={"a": 1, "rope_scaling": YARN})
    assert notices == ["trust_remote_code has no effect. No checkpoint's code is ever run."]
    assert overrides == {"a": 1} and "max_model_len" in inspect.signature(declaration).parameters


def test_llm_refuses_a_keyword_before_it_looks_for_the_model():
    with pytest.raises(TypeError, match=r"Did you mean max_model_len\?"):
        LLM("./nowhere", max_model_length=8)
    with pytest.raises(StartupError, match="logits_processors is not supported"):
        LLM("./nowhere", logits_processors=[object])
