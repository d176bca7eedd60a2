import json

import pytest

from jaxserve.bench.workloads import Job, random_jobs, read_jobs
from jaxserve.errors import StartupError

LINES = '{"prompt": "caf\u00e9\u2028two", "output_tokens": 3}\n{"prompt": [5, 6]}\n'


def read(tmp_path, data, output_len=None):
    (path := tmp_path / "data").write_bytes(data if isinstance(data, bytes) else data.encode())
    return read_jobs(str(path), output_len=output_len, default_output_len=7)


def test_random_jobs_repeat_their_lengths_but_not_their_tokens_unless_seeded():
    first, second = (random_jobs(50, 20, 10, range_ratio=0.5, prefix_len=6, vocab_size=301) for _ in range(2))
    assert [(len(j.prompt), j.output_tokens) for j in first] == [(len(j.prompt), j.output_tokens) for j in second]
    assert {job.output_tokens for job in first} == set(range(5, 16))
    assert len({tuple(job.prompt[:6]) for job in first + second}) == 2
    assert max(token for job in first for token in job.prompt) < 301
    assert random_jobs(3, 9, 1, seed=4) == random_jobs(3, 9, 1, seed=4)


@pytest.mark.parametrize(
    "data",
    [
        LINES.encode(),
        LINES.encode("utf-8-sig"),
        LINES.replace("\n", "\r\n").encode(),
        f"\n \n{LINES}\n\n".encode(),
        LINES.rstrip().encode(),
        LINES.replace("3}", "3.0}").encode(),
    ],
)
def test_a_jsonl_file_reads_the_same_however_it_was_saved(tmp_path, data):
    assert read(tmp_path, data) == ([Job("caf\u00e9\u2028two", 3), Job([5, 6], 7)], 0)


def test_sharegpt_gives_each_conversations_first_exchange_and_counts_those_without_one(tmp_path):
    def conversation(*turns):
        return {"conversations": [{"from": speaker, "value": text} for speaker, text in turns]}

    entries = [
        conversation(("system", "Be brief."), ("human", "Hi \ud83e"), ("gpt", "123456789"), ("human", "More")),
        conversation(("human", "Unanswered")),
        conversation(("human", "x" * 5000), ("gpt", "Too long a prompt")),
    ]
    assert read(tmp_path, json.dumps(entries, indent=1)) == ([Job("Hi \ufffd", 3)], 2)
    assert read(tmp_path, json.dumps(entries), output_len=50)[0] == [Job("Hi \ufffd", 50)]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (LINES + "\n{oops", "line 4: not valid JSON"),
        (LINES + '{"text": "a"}', 'line 3: expected an object with "prompt"'),
        ('{"prompt": "a", "output_tokens": 0}', "line 1: output_tokens must be a positive integer"),
        ('[{"prompt": "a"}, {"prompt": [1.5]}]', "entry 2: prompt must be text"),
        ("[" * 100_000, "not valid JSON"),
        (b'{"prompt": "caf\xe9"}', "cannot be read"),
        ("", "no usable request"),
    ],
    ids=range(7),
)
def test_a_bad_file_is_refused_with_the_place_and_the_cause(tmp_path, data, message):
    with pytest.raises(StartupError, match=message):
        read(tmp_path, data)
