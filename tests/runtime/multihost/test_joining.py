"""Who may join a group. Host 0's side runs in a thread, and no device is opened."""

import json
import shutil
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import asdict, replace
from pathlib import Path

import pytest
from safetensors.numpy import load_file, save_file

from jaxserve import EngineArgs, StartupError
from jaxserve.cli import main
from jaxserve.files.model_files import ModelFiles
from jaxserve.protocol.channel import Channel, ChannelError
from jaxserve.protocol.host_identity import differences, identify
from jaxserve.protocol.host_messages import Beat, Join, Rejected, ToAgent, Welcome
from jaxserve.protocol.messages import Alive, CheckingKernel, Refused, Start
from jaxserve.protocol.secret import VARIABLE
from jaxserve.runtime.multihost import group as groups
from tests.engines import wait_until
from tests.runtime.multihost.groups import SECRET, Agent, free_port


class Waiting:
    """Host 0 of three, which is never complete."""

    def __init__(self, args, files):
        self.args, self.files, self.is_over, self.sent = args, files, False, []

    def group(self, send, *, is_first=True, **changes):
        start = Start(args=asdict(self.args) | changes, files=self.files, is_first=is_first)
        return groups.Group(start, send, exit=self.exit)

    def exit(self, status, details):
        self.is_over = True
        raise ChannelError("the core has exited")

    def send(self, message):
        self.sent.append(message)
        if self.is_over:
            raise StopIteration

    def join(self, rank=1, **changes):
        """The channel, and host 0's answer to a first beat."""

        def connect():
            with suppress(ConnectionRefusedError):
                return socket.create_connection(("127.0.0.1", self.args.master_port))

        channel = Channel(wait_until(connect), SECRET.encode(), ToAgent, is_first_host=False)
        assert isinstance(channel.receive(), Welcome)
        channel.send(Join(rank=rank, identity=identify(replace(self.args, **changes), self.files)))
        channel.send(Beat())
        return channel, channel.receive()


@pytest.fixture
def host(tiny_model, monkeypatch):
    monkeypatch.setenv(VARIABLE, SECRET)
    args = EngineArgs(tiny_model, nnodes=3, tensor_parallel_size=3, master_port=free_port())
    waiting = Waiting(args, ModelFiles.find(tiny_model))
    with ThreadPoolExecutor(1) as pool:
        waiting.open = lambda **changes: pool.submit(waiting.group(waiting.send, **changes).form)
        yield waiting
        waiting.is_over = True


def test_a_host_with_other_options_exits_with_a_line_that_names_them(host, tmp_path):
    host.open()
    options = {"nnodes": 3, "tensor_parallel_size": 3, "master_port": host.args.master_port, "dtype": "float16"}
    with closing(Agent(host.args.model, options | {"step_timeout": 5, "port": 1}, 1, tmp_path)) as agent:
        assert agent.process.wait(60) == 1
    assert agent.log.endswith('Host 1 differs from host 0: --dtype is "float16" on host 1 and "auto" on host 0.\n')
    assert "no use for --port" in agent.log
    assert host.join()[1] == Beat()


def test_a_host_with_another_secret_exits_and_host_0_keeps_waiting(host, tmp_path, monkeypatch):
    monkeypatch.setattr("tests.runtime.multihost.groups.SECRET", "some other group's secret")
    host.open()
    options = {"nnodes": 3, "tensor_parallel_size": 3, "master_port": host.args.master_port}
    with closing(Agent(host.args.model, options, 1, tmp_path)) as agent:
        assert agent.process.wait(60) == 1
    assert agent.log.endswith("is not this group's host 0: it has another secret.\n")
    assert host.join()[1] == Beat()


def test_a_rank_is_taken_only_while_its_holder_is_there(host):
    host.open()
    holder, _ = host.join()
    assert host.join()[1] == Rejected(reason="Another host already has --node-rank 1.", is_final=False)
    holder.close()
    wait_until(lambda: host.join()[1] == Beat())


def test_what_the_front_has_pinned_is_no_difference(host):
    host.open(is_first=False, num_gpu_blocks_override=9, max_model_len=99, attention_backend="xla")
    assert "--block-size is 32" in host.join(block_size=32)[1].reason
    assert host.join()[1] == Beat()


def test_a_reload_is_refused_at_once_if_a_host_lacks_the_checkpoint(host, tmp_path):
    original, host.files = host.files, ModelFiles(str(tmp_path))
    (tmp_path / "config.json").write_text("{}")
    host.open(is_first=False)
    host.files = original
    with pytest.raises(ChannelError):
        host.join()
    assert any(isinstance(message, Refused) and "lacks the checkpoint" in message.reason for message in host.sent)


def test_a_host_that_never_comes_back_is_given_up_on(host, monkeypatch):
    monkeypatch.setattr(groups, "_REJOIN_SECONDS", 0.1)
    with pytest.raises(StartupError, match="lacks host 1, 2"):
        host.open(is_first=False).result()


def test_a_busy_port_is_named(host):
    with socket.create_server(("127.0.0.1", host.args.master_port)), pytest.raises(StartupError, match="--master-port"):
        host.open().result()


def test_a_kernel_stays_under_suspicion_while_any_host_checks_it(host):
    group, checking = host.group((sent := []).append), CheckingKernel(option="attention_backend")
    for message, rank in (checking, 1), (Alive(), 0), (Alive(), 1):
        group.report(message, rank)
    assert sent == [checking, checking, Alive()]


def test_a_model_is_known_by_its_content_and_not_by_its_place(host, tmp_path, monkeypatch):
    copy, ours = Path(shutil.copytree(host.args.model, tmp_path / "copy")), identify(host.args, host.files)

    def found():
        return differences(ours, identify(replace(host.args, model=copy), ModelFiles.find(str(copy))), 1)

    assert not found()
    tensors = load_file(copy / "model.safetensors")
    tensors["model.layers.1.self_attn.q_proj.weight"] += 1e-3
    save_file(tensors, copy / "model.safetensors", {"format": "pt"})
    assert "model's weights" in found()
    assert "config.json" not in found()
    (copy / "config.json").write_text(json.dumps(host.files.read_config({"rms_norm_eps": 0.1})))
    assert "model's config.json" in found()
    monkeypatch.setattr("jaxserve.__version__", "0.0.1")
    assert "the version of jaxserve is 0.0.1 on host 1" in found()


@pytest.mark.parametrize(
    ("flags", "problem"),
    [
        ("--nnodes 2 -tp 2 -dp 2", "data_parallel_size and nnodes"),
        ("--nnodes 2 -tp 3", "multiple of nnodes"),
        ("--nnodes 2 -tp 2 --node-rank 2", "must be below nnodes"),
        ("--nnodes 2 -tp 2 --master-port 70000", "at most 65535"),
        ("--master-port 1234", "need nnodes"),
        ("--headless", "--node-rank above 0"),
    ],
)
def test_options_that_cannot_work_are_refused_by_name(flags, problem, capsys):
    assert main(["serve", "no/model", *flags.split()]) == 1
    assert problem in capsys.readouterr().err


def test_only_the_first_host_can_take_requests(host):
    with pytest.raises(StartupError, match="jaxserve serve"):
        host.group(host.send, node_rank=1)
