"""Signing in and staying connected, against a real sshd, with asyncssh and with the system's ssh."""

import asyncio
import contextlib
import os
import stat
import subprocess
import sys

import psutil
import pytest

from gridjobs.concurrency.backoff import Backoff
from gridjobs.model.errors import AuthError, InvalidSettings, Rejected, Unavailable
from gridjobs.model.spec import JobSpec
from gridjobs.testing import FakeCluster
from gridjobs.transport.hosts.process import run_process
from gridjobs.transport.hosts.staging import stage_in
from tests.support.common import apt_install, eventually, free_port
from tests.support.sshd import make_key, sshd
from tests.transport.hosts.test_host import AWKWARD

pytestmark = pytest.mark.slow


async def who(host):
    return (await host.run(["id", "-un"])).out.strip()


def soon(check):
    return asyncio.to_thread(eventually, check)


def config_file(folder, server, text):
    (folder / "config").write_text(
        f"{text}\nHost *\nIdentityAgent none\nUserKnownHostsFile {server.folder}/known_hosts\n"
    )
    return {"ssh_config": str(folder / "config"), "key_file": None, "known_hosts": None}


@pytest.mark.parametrize(("limit", "callers"), [(10, 100), (3, 20), (1, 6)])
async def test_all_callers_share_one_connection_within_the_session_limit(reach, openssh, limit, callers):
    with sshd(config=[f"MaxSessions {limit}"], shell="/bin/sh") as server:
        host = reach(server, openssh=openssh)
        assert await host.read("/dev/null") == b""
        answers = await asyncio.gather(*(host.run(["echo", str(number)]) for number in range(callers)))
        assert [int(answer.out) for answer in answers] == list(range(callers))
        # Where one session is all there is, SFTP has to be given up, and its connection with it.
        assert 1 <= server.connections <= (2 if limit == 1 and not openssh else 1)
        await host.aclose()
        await soon(lambda: not server.children())


async def test_an_idle_connection_sends_nothing(server, reach, openssh, tmp_path):
    passed = []

    async def relay(reader, writer):
        async def copy(source, target):
            with contextlib.suppress(ConnectionError), contextlib.closing(target):
                while data := await source.read(2**16):
                    passed.append(data)
                    target.write(data)

        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", server.port)
        await asyncio.gather(copy(reader, far_writer), copy(far_reader, writer))

    async with await asyncio.start_server(relay, "127.0.0.1", 0) as listener:
        port = listener.sockets[0].getsockname()[1]
        (tmp_path / "config").write_text("ServerAliveInterval 1\n")
        settings = {"host_key": server.host_key, "ssh_config": str(tmp_path / "config"), "openssh": openssh}
        host = reach(server, url=f"ssh://root@127.0.0.1:{port}", **settings)
        await host.run(["true"])

        async with asyncio.timeout(30):  # The last packets of the command may still be on their way.
            while passed:
                passed.clear()
                await asyncio.sleep(1.2)
        await host.aclose()


async def test_it_reconnects_and_says_whether_a_command_may_have_run(reach, openssh, tmp_path):
    with sshd() as server:
        host = reach(server, openssh=openssh)
        await host.write(f"{tmp_path}/file", b"text")
        command = asyncio.create_task(host.run(["sh", "-c", f"echo once >>{tmp_path}/ran; sleep 60"]))
        await soon((tmp_path / "ran").exists)
        server.stop()
        with pytest.raises(Unavailable, match="broke") as during:
            await command
        await soon(lambda: not [child for child in psutil.Process().children() if str(server.port) in _words(child)])
        with pytest.raises(Unavailable, match="Cannot reach root@127.0.0.1") as before:
            await host.run(["true"])
        assert (during.value.maybe_done, before.value.maybe_done) == (True, False)
        server.start()
        assert await asyncio.gather(who(host), host.read(f"{tmp_path}/ran")) == ["root", b"once\n"]
        assert server.connections == 2


def _words(process):
    with contextlib.suppress(psutil.Error):
        return process.cmdline()
    return []


async def test_a_connection_that_has_gone_deaf_is_replaced(reach, openssh, monkeypatch):
    with sshd() as server:
        host = reach(server, openssh=openssh)
        await host.run(["true"])
        go_deaf(server)
        with contextlib.suppress(Unavailable), monkeypatch.context() as patch:
            patch.setattr("gridjobs.transport.hosts.ssh.CONNECT_TIMEOUT", 0.3)
            await host.run(["true"], timeout=0.3)
        assert await who(host) == "root"
        assert server.connections >= 2


def go_deaf(server):
    for child in server.children():
        with contextlib.suppress(psutil.NoSuchProcess):
            child.suspend()


@contextlib.contextmanager
def users_master(server, folder, **person):
    """Open a ControlMaster connection as a user would. Give its process, and the settings that lead to it."""
    text = f"Host site\nHostName 127.0.0.1\nPort {server.port}\nUser root\nIdentityFile {server.key_file}\n"
    settings = config_file(folder, server, f"{text}ControlMaster auto\nControlPath {server.folder}/master")
    with subprocess.Popen(["ssh", "-F", settings["ssh_config"], "-N", "site"], env=os.environ | person) as master:
        try:
            eventually((server.folder / "master").exists)
            yield master, {"url": "slurm+ssh://site", "openssh": True, **settings}
        finally:
            master.kill()


@pytest.mark.parametrize("way", ["asyncssh", "own master", "user's master", "user's master is halted"])
async def test_a_call_that_hangs_past_its_patience_is_tried_over_a_new_connection(reach, tmp_path, monkeypatch, way):
    monkeypatch.setattr("gridjobs.transport.hosts.openssh._CHECK_TIMEOUT", 0.3)
    monkeypatch.setattr("gridjobs.client.session._AFTER_OUTAGE", Backoff(0, 0))
    with sshd() as server, contextlib.ExitStack() as stack:
        master, settings = None, {"openssh": way == "own master"}
        if way.startswith("user"):
            master, settings = stack.enter_context(users_master(server, tmp_path))
        host = reach(server, **settings)
        await host.run(["true"])
        if way.endswith("halted"):
            psutil.Process(master.pid).suspend()
        elif way != "asyncssh":
            go_deaf(server)
        # asyncssh itself replaces a connection that is dead before a command starts, so this one dies during it.
        halt = ["sh", "-c", f"kill -STOP {' '.join(str(child.pid) for child in server.children())}; sleep 60"]
        tries = [lambda: host.run(halt, timeout=0.5), lambda: who(host)]
        async with FakeCluster().connect() as cluster:
            assert await cluster._client.session.call(lambda: tries.pop(0)(), patience=0.2) == "root"
        assert server.connections == 2
        assert master is None or master.poll() is None


async def test_a_master_that_dies_after_answering_another_command_is_replaced(reach, monkeypatch):
    monkeypatch.setattr("gridjobs.transport.hosts.openssh._CHECK_TIMEOUT", 0.3)
    with sshd() as server:
        host = reach(server, openssh=True)
        await host.run(["true"])

        async def hang(*_, **__):
            monkeypatch.setattr("gridjobs.transport.hosts.openssh.run_process", run_process)
            await host.run(["true"])
            go_deaf(server)
            raise TimeoutError

        monkeypatch.setattr("gridjobs.transport.hosts.openssh.run_process", hang)
        with pytest.raises(Unavailable, match="no answer"):
            await who(host)
        assert (await who(host), server.connections) == ("root", 2)


async def test_the_users_master_is_kept_while_it_answers_and_named_once_it_does_not(reach, tmp_path, monkeypatch):
    with sshd(config=["AuthenticationMethods publickey,password"]) as server:
        server.install("answer", f"#!/bin/sh\necho {server.password}\n")
        person = {"SSH_ASKPASS": str(server.bin / "answer"), "SSH_ASKPASS_REQUIRE": "force"}
        with users_master(server, tmp_path, **person) as (_, settings):
            host = reach(server, **settings)
            with pytest.raises(Unavailable, match="no answer"):
                await host.run(["sleep", "60"], timeout=0.3)
            assert (await who(host), server.connections) == ("root", 1)
            go_deaf(server)
            with pytest.raises(Unavailable, match="no answer"):
                await host.run(["true"], timeout=0.3)
            with monkeypatch.context() as patch:
                patch.setattr("gridjobs.transport.hosts.openssh._CHECK_TIMEOUT", 0.3)
                with pytest.raises(AuthError, match="gives no answer; end it with: ssh -O exit site"):
                    await who(host)
            for child in server.children():
                with contextlib.suppress(psutil.NoSuchProcess):
                    child.resume()
            assert await who(host) == "root"


def test_a_forked_child_that_exits_leaves_its_parents_connection_alone(openssh, tmp_path):
    with sshd() as server:
        program = f"""if True:
            import gc, os, pathlib, sys, time
            from concurrent.futures import ThreadPoolExecutor
            from gridjobs.concurrency.loop import block_on
            from gridjobs.transport.hosts import SshSettings, ssh_host
            connect = lambda: ssh_host({server.url()!r}, SshSettings(openssh={openssh}, **{server.settings!r}))
            host, began, gate = connect(), pathlib.Path("began").absolute(), pathlib.Path("gate").absolute()
            line = f"cat; touch {{began}}; until [ -e {{gate}} ]; do sleep 0.02; done; echo under way"
            under_way = ThreadPoolExecutor().submit(block_on, host.run(["sh", "-c", line]))
            while not began.exists() and not under_way.done():
                time.sleep(0.02)
            if not (child := os.fork()):
                gc.collect()
                print(block_on(connect().run(["echo", "child"])).out, end="", flush=True)
                sys.exit()
            os.waitpid(child, 0)
            gate.touch()
            print(under_way.result().out, block_on(host.run(["echo", "later"])).out, sep="", end="")
        """
        env = {**os.environ, "TMPDIR": str(server.folder)}
        done = subprocess.run([sys.executable, "-c", program], env=env, cwd=tmp_path, capture_output=True, text=True)
        assert (done.stdout, server.connections) == ("child\nunder way\nlater\n", 2), done.stderr
        assert not list(server.folder.glob("gridjobs-*"))


async def test_host_keys_are_verified_unless_switched_off_by_name(server, reach, openssh, tmp_path):
    other = make_key(tmp_path / "other").with_suffix(".pub").read_text()
    (tmp_path / "empty").touch()
    (tmp_path / "changed").write_text(f"[127.0.0.1]:{server.port} {other}")
    (tmp_path / "lax").write_text("StrictHostKeyChecking no\n")
    before = server.connections
    for wrong, words in (
        ({"known_hosts": f"{tmp_path}/empty"}, "is unknown"),
        ({"known_hosts": f"{tmp_path}/changed"}, "has changed"),
        ({"host_key": other}, "has changed"),
    ):
        with pytest.raises(AuthError, match=f"^The host key of root@127.0.0.1:{server.port} {words} "):
            await who(reach(server, openssh=openssh, ssh_config=f"{tmp_path}/lax", **wrong))
    assert server.connections == before
    (tmp_path / "untidy").write_text(f"damaged\n[127.0.0.1]:{server.port} {server.host_key}\r\n")
    subprocess.run(["cp", server.settings["known_hosts"], tmp_path / "hashed"], check=True)
    subprocess.run(["ssh-keygen", "-H", "-f", tmp_path / "hashed"], check=True, capture_output=True)
    for right in (
        {"known_hosts": f"{tmp_path}/untidy"},
        {"known_hosts": f"{tmp_path}/hashed"},
        {"known_hosts": f"{tmp_path}/empty", "host_key": server.host_key},
        {"known_hosts": None, "verify_host_key": False},
    ):
        assert await who(reach(server, openssh=openssh, **right)) == "root"


async def test_the_refusal_shows_a_fingerprint_that_can_be_pinned(server, reach, tmp_path):
    listed = subprocess.run(["ssh-keygen", "-lf", server.folder / "host_key.pub"], capture_output=True, text=True)
    with pytest.raises(AuthError) as caught:
        await who(reach(server, host_key="SHA256:" + "A" * 43))
    assert listed.stdout.split()[1] in str(caught.value)
    assert await who(reach(server, host_key=listed.stdout)) == "root"


async def test_many_callers_make_one_refused_attempt(server, reach, openssh, tmp_path):
    host = reach(server, openssh=openssh, key_file=str(make_key(tmp_path / "stranger")))
    before = server.count("Connection from")
    errors = await asyncio.gather(*(who(host) for _ in range(10)), return_exceptions=True)
    assert all(isinstance(error, AuthError) and "refused the sign-in" in str(error) for error in errors)
    assert server.count("Connection from") == before + 1


async def test_a_password(server, reach):
    assert await who(reach(server, "labuser", key_file=None, password=server.password)) == "labuser"
    before = server.count("Failed password")
    with pytest.raises(AuthError) as caught:
        await who(reach(server, "labuser", key_file=None, password="wrong-guess"))
    assert "wrong-guess" not in str(caught.value)
    await soon(lambda: server.count("Failed password") == before + 1)


@pytest.mark.parametrize("line_end", ["\n", "\r\n", " ", "\\n"])
async def test_a_key_as_text_however_a_form_has_stored_it(server, reach, line_end):
    assert await who(reach(server, key_file=None, key=server.key_file.read_text().replace("\n", line_end))) == "root"


async def test_a_key_with_a_passphrase(server, reach, tmp_path):
    server.authorize(key := make_key(tmp_path / "locked", "open sesame"))
    assert await who(reach(server, key_file=str(key), passphrase="open sesame")) == "root"
    for settings in ({"key_file": str(key)}, {"key_file": str(key), "passphrase": "no"}, {"key_file": f"{key}.pub"}):
        with pytest.raises(InvalidSettings, match="key_file .* cannot be used"):
            await who(reach(server, **settings))


async def test_a_named_file_must_exist(server, reach, openssh):
    for name in ("key_file", "known_hosts", "ssh_config"):
        with pytest.raises(InvalidSettings, match=f"{name}: /no/such does not exist"):
            await who(reach(server, openssh=openssh, **{name: "/no/such"}))


async def test_an_agent(server, reach, openssh, tmp_path, monkeypatch):
    socket = server.folder / f"agent-{openssh}"
    (tmp_path / "config").write_text("IdentityFile /nonexistent\n")
    monkeypatch.setenv("SSH_AUTH_SOCK", str(socket))
    with subprocess.Popen(["ssh-agent", "-D", "-a", socket], stdout=subprocess.DEVNULL) as agent:
        try:
            eventually(lambda: not subprocess.run(["ssh-add", server.key_file], capture_output=True).returncode)
            assert await who(reach(server, openssh=openssh, key_file=None, ssh_config=f"{tmp_path}/config")) == "root"
        finally:
            agent.terminate()


async def test_an_alias_and_a_jump_host_from_the_configuration(server, reach, openssh, tmp_path):
    text = f"""
        Host Cluster
          User labuser
          ProxyJump gate
          RequestTTY force
          RemoteCommand tmux
          ForwardAgent yes
        Host gate
          User root
        Host Cluster cluster gate
          HostName 127.0.0.1
          Port {server.port}
          IdentityFile /nonexistent
          IdentityFile {server.key_file}
    """.replace("Host Cluster\n", "Host Cluster cluster\n")
    before = server.connections
    host = reach(server, url="slurm+ssh://Cluster", openssh=openssh, **config_file(tmp_path, server, text))
    assert await who(host) == "labuser"
    assert server.connections == before + 2


async def test_jump_hosts_as_a_setting_are_verified_too(server, server_without_sftp, reach, openssh):
    gate = server_without_sftp
    gate.authorize(server.key_file)
    jump = f"root@127.0.0.1:{gate.port}"
    with pytest.raises(AuthError, match="host key"):
        await who(reach(server, openssh=openssh, jump=jump))
    before = gate.connections
    pinned = f"{server.host_key}\n{gate.host_key}"
    assert (
        await who(reach(server, openssh=openssh, jump=f"{jump},labuser@127.0.0.1:{gate.port}", host_key=pinned))
        == "root"
    )
    assert gate.connections == before + 2


async def test_the_users_control_master_serves_a_site_with_two_factors(reach, tmp_path):
    with sshd(config=["AuthenticationMethods publickey,password"]) as server:
        text = f"Host site\nHostName 127.0.0.1\nPort {server.port}\nUser labuser\nIdentityFile {server.key_file}\n"
        settings = config_file(tmp_path, server, f"{text}ControlMaster auto\nControlPath {server.folder}/%r")
        host = reach(server, url="slurm+ssh://site", openssh=True, **settings)
        with pytest.raises(AuthError, match="ssh -fN site"):
            await who(host)
        server.install("answer", f"#!/bin/sh\necho {server.password}\n")
        person = {**os.environ, "SSH_ASKPASS": str(server.bin / "answer"), "SSH_ASKPASS_REQUIRE": "force"}
        with subprocess.Popen(["ssh", "-F", settings["ssh_config"], "-N", "site"], env=person) as master:
            try:
                await soon((server.folder / "labuser").exists)
                assert set(await asyncio.gather(*(who(host) for _ in range(12)))) == {"labuser"}
                await host.aclose()
                assert (await who(host), server.connections) == ("labuser", 1)
            finally:
                master.terminate()
        with pytest.raises(AuthError):
            await who(host)


def test_no_connection_outlives_a_killed_process():
    with sshd() as server:
        program = f"""if True:
            import asyncio, os, sys
            from gridjobs.transport.hosts import SshSettings, ssh_host
            async def main():
                host = ssh_host({server.url()!r}, SshSettings(openssh=True, **{server.settings!r}))
                assert (await host.run(["true"])).code == 0 and "asyncssh" not in sys.modules
                os.kill(os.getpid(), 9)
            asyncio.run(main())
        """
        done = subprocess.run([sys.executable, "-c", program], env={**os.environ, "TMPDIR": str(server.folder)})
        assert (done.returncode, server.connections) == (-9, 1)
        eventually(lambda: not server.children())


async def test_paths_start_at_home_and_a_login_adds_its_environment(noisy_server, reach, openssh):
    home = noisy_server.home()
    (home / ".bash_profile").write_text("echo Message of the day; export SITE=lab\n")
    host = reach(noisy_server, openssh=openssh)
    assert [await host.absolute(path) for path in ("~", "~/a", "a/b", "/c")] == [
        f"{home}",
        f"{home}/a",
        f"{home}/a/b",
        "/c",
    ]
    done = await host.run(["printenv", "SITE"], login=True)
    assert (done.out, done.err) == ("lab\n", "")


@pytest.mark.parametrize("sftp", [True, False])
async def test_an_ordinary_user_with_an_open_umask(reach, sftp, tmp_path):
    (tmp_path / "data/sub").mkdir(parents=True)
    (tmp_path / "data/sub/file").touch(0o777)
    with sshd(sftp=sftp) as server:
        home = server.home("labuser")
        (home / ".bashrc").write_text("umask 0\n")
        host = reach(server, "labuser")
        await stage_in(host, JobSpec(inputs=[tmp_path / "data"]), "jobs/one")
        made = [home / "jobs", *(home / "jobs").rglob("*")]
        assert [path.stat().st_mode & stat.S_IWOTH for path in made] == [0] * 5
        assert bool(server.count("subsystem 'sftp'")) == sftp
        (server.folder / "closed").mkdir(0o700)
        for call in (host.read(f"{server.folder}/closed/file"), host.mkdir(f"{server.folder}/new")):
            with pytest.raises(Rejected, match="on labuser@127.0.0.1.*Permission denied"):
                await call


async def test_a_login_shell_that_is_not_posix(reach, openssh, tmp_path):
    apt_install("tcsh")
    with sshd(sftp=False, shell="/usr/bin/tcsh") as server:
        (server.home() / ".cshrc").write_text("echo Welcome\n")
        host = reach(server, openssh=openssh)
        assert (await host.run(["printf", "%s\\n", *AWKWARD])).out.splitlines() == AWKWARD
        await host.write(f"{tmp_path}/it's!", b"text")
        assert await host.read(f"{tmp_path}/it's!") == b"text"
        assert len(await host.walk(str(tmp_path))) == 2


async def test_a_site_that_allows_only_some_commands(reach, openssh, tmp_path):
    (tmp_path / "gate").write_text("""case $SSH_ORIGINAL_COMMAND in
        *sftp-server | id\\ * | pwd | dd\\ *) exec $SSH_ORIGINAL_COMMAND ;;
        *) echo 'Command rejected' >&2; exit 1 ;;
    esac""")
    with sshd(config=[f"ForceCommand sh {tmp_path}/gate"]) as server:
        (server.home() / "out").write_text("text")
        host = reach(server, openssh=openssh)
        assert await who(host) == "root"
        assert await host.read("out", 1) == b"ext"
        refused = await host.run(["sinfo"])
        assert (refused.code, refused.err) == (1, "Command rejected\n")


async def test_a_host_that_offers_only_sftp(reach):
    with sshd(config=["ForceCommand internal-sftp"]) as server:
        host = reach(server)
        await host.write("~/file", b"text")
        assert await host.tail(f"{server.home()}/file", 2) == b"xt"


async def test_files_over_sftp_start_no_further_process(server, reach, tmp_path):
    host = reach(server)
    await host.write(f"{tmp_path}/log", b"line")
    before = server.sessions
    assert set(await asyncio.gather(*(host.read(f"{tmp_path}/log") for _ in range(100)))) == {b"line"}
    assert server.sessions == before


async def test_a_closed_port(server, reach, openssh):
    with pytest.raises(Unavailable, match="Cannot reach") as caught:
        await who(reach(server, url=f"ssh://root@127.0.0.1:{free_port()}", openssh=openssh))
    assert not caught.value.maybe_done
