"""Every file is written whole or not at all, whatever its name leads to."""

import os
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from attnladder.reference.core.files import load_arrays, replacing
from support import peer


def write(path, content=b"new"):
    with replacing(path) as draft:
        draft.write_bytes(content)


def listing(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def command(*words, file_size=None, **options):
    """The command line, on a disk that is full once a file has `file_size` bytes."""
    limit = f"import resource as r; r.setrlimit(r.RLIMIT_FSIZE, ({file_size}, {file_size}))"
    script = f"from attnladder.cli import main; {limit if file_size else 'pass'}; main()"
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **options}
    return subprocess.run([sys.executable, "-B", "-c", script, *words], timeout=120, **options)


@pytest.mark.parametrize("mode", [0o600, 0o664, 0o755])
def test_the_mode_is_kept(tmp_path, mode):
    (path := tmp_path / "grades").touch()
    path.chmod(mode)
    write(path)
    assert (stat.S_IMODE(path.stat().st_mode), path.read_bytes()) == (mode, b"new")
    assert os.listdir(tmp_path) == ["grades"]


def test_a_new_file_has_the_usual_mode_and_may_have_the_longest_name(tmp_path):
    (tmp_path / "usual").touch()
    write(path := tmp_path / ("x" * 255))
    assert path.stat().st_mode == (tmp_path / "usual").stat().st_mode


def test_root_keeps_the_owner_and_others_respect_read_only(tmp_path):
    write(path := tmp_path / "grades", b"old")
    path.chmod(0o444)
    if os.geteuid() == 0:
        os.chown(path, 1234, 5678)
        write(path)
        assert (path.stat().st_uid, path.stat().st_gid) == (1234, 5678)
    else:
        with pytest.raises(PermissionError, match="read-only"):
            write(path)
        assert path.read_bytes() == b"old"


@pytest.mark.parametrize("exists", [True, False])
def test_a_link_stays_a_link(tmp_path, exists):
    if exists:
        (tmp_path / "real").write_bytes(b"old")
    (tmp_path / "link").symlink_to("real")
    write(tmp_path / "link")
    assert (tmp_path / "link").is_symlink()
    assert listing(tmp_path) == {"link": b"new", "real": b"new"}


def test_a_loop_of_links_is_refused(tmp_path):
    (tmp_path / "loop").symlink_to("loop")
    with pytest.raises(ValueError, match="not a regular file"):
        write(tmp_path / "loop")


def test_an_interrupted_write_changes_nothing(tmp_path):
    def write_half(path):
        with replacing(path) as draft:
            draft.write_bytes(b"ha")
            raise KeyboardInterrupt

    write(tmp_path / "grades", b"old")
    for name in "grades", "other":
        with pytest.raises(KeyboardInterrupt):
            write_half(tmp_path / name)
    assert (os.listdir(tmp_path), listing(tmp_path)) == (["grades"], {"grades": b"old"})


def test_a_named_pipe_and_a_device_stay_what_they_are(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with ThreadPoolExecutor() as pool:
        received = pool.submit(pipe.read_bytes)
        write(pipe)
    assert (received.result(), pipe.is_fifo()) == (b"new", True)
    leader, follower = os.openpty()
    write(os.ttyname(follower))
    assert os.read(leader, 9) == b"new"
    os.close(leader), os.close(follower)


def test_a_descriptor_is_written_where_it_stands(tmp_path):
    with open(tmp_path / "log", "wb", buffering=0) as log:
        log.write(b"before ")
        write(f"/dev/fd/{log.fileno()}")
        log.write(b" after")
    assert listing(tmp_path) == {"log": b"before new after"}


def test_arrays_go_down_a_pipe(tmp_path):
    done = command("run", "tiny", "--output", "/dev/stdout")
    assert done.returncode == 0, done.stderr
    (tmp_path / "piped.npz").write_bytes(done.stdout)
    assert list(load_arrays(tmp_path / "piped.npz")) == ["out0"]


def test_grades_alone_are_appended_to_standard_output(tmp_path):
    (tmp_path / "work").mkdir()
    (tmp_path / "log").write_bytes(b"before\n")
    words = "grade", "work", "--assignment", "online_softmax", "--csv", "/dev/stdout"
    with open(tmp_path / "log", "ab") as log:
        done = command(*words, stdout=log, cwd=tmp_path)
    assert (done.returncode, b"0 of 10 points" in done.stderr) == (1, True)
    before, header, row = (tmp_path / "log").read_text("utf-8").splitlines()
    assert (before, "submission," in header, row[:10]) == ("before", True, "work,0,10,")


@pytest.mark.parametrize(
    "words",
    [
        "grade work --assignment online_softmax --csv old.csv",
        "grade work --assignment online_softmax --gradescope old.json",
        "run tiny --output old.npz",
        "layout mfma_f32_16x16x32 --plot old.svg",
    ],
)
def test_a_full_disk_leaves_the_old_file(tmp_path, words):
    if "--plot" in words:
        peer("matplotlib.font_manager")  # which writes its own cache, while there is room
    name = words.split()[-1]
    (tmp_path / name).write_bytes(b"old")
    (tmp_path / "work").mkdir()
    done = command(*words.split(), file_size=64, cwd=tmp_path)
    assert done.returncode == 2, done.stderr
    assert f"cannot write {name}: File too large" in done.stderr.decode()
    assert (sorted(os.listdir(tmp_path)), listing(tmp_path)) == ([name, "work"], {name: b"old"})
