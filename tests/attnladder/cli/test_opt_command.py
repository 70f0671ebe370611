"""`attnladder opt`, and the same from Python."""

import json
import sys

import pytest

import attnladder as al
from attnladder import cli
from attnladder.reference.ir.modules.reader import examples


@pytest.fixture
def opt(monkeypatch, capsys):
    def run(words, status=0):
        monkeypatch.setattr(sys, "argv", ["attnladder", "opt", *words.split()])
        with pytest.raises(SystemExit) as exited:
            cli.main()
        assert exited.value.code == status
        return capsys.readouterr()

    return run


def test_it_prints_what_python_gives(opt):
    program = al.load("tiny")
    assert opt("tiny") == (str(program), "")
    tiled = str(program.opt("to-online", " tile { block-kv = 8 } "))
    assert opt("tiny --passes to-online,tile{block_kv=8}") == (tiled, "")
    assert opt("tiny --passes to-online --passes tile{block_kv=8}") == (tiled, "")
    assert "step %c8" in tiled


def test_each_prints_a_dump_that_reads_back(opt):
    dump, _ = opt("tiny --passes to-online,decompose --each")
    banners = [line for line in dump.splitlines() if line.startswith("//")]
    assert [line.split()[5] for line in banners] == ["parsing", "to-online", "decompose"]
    assert str(al.parse(dump, func="tiny#2")) == str(al.load("tiny").opt("to-online"))
    with pytest.raises(ValueError, match=r"it has: tiny \(up to tiny#3\)"):
        al.parse(dump, func="tiny#4")


def test_bytes_shows_both_choices(opt):
    small = 2 * 3 * 100 * 2 * 64 * 2
    report = json.loads(opt("fp8_cache --passes fuse-broadcast --bytes --dims 100 --json").out)
    assert [(row["after"], row["taken"], row["total"]) for row in report["bytes"]] == [
        ("parsing", True, 5 * small),
        ("fuse-broadcast{into=attention}", True, small),
        ("fuse-broadcast{into=producer}", False, 4 * small),
    ]
    assert report["ir"] == str(al.load("fp8_cache").opt("fuse-broadcast"))
    table, _ = opt("fp8_cache --passes fuse-broadcast{into=producer} --bytes --dims 100")
    assert ["(instead:", "fuse-broadcast{into=attention})", f"{small:,}"] in [
        line.split()[:3] for line in table.splitlines()
    ]


@pytest.mark.parametrize(
    ("example", "passes", "reason"),
    [
        ("tiny", "tile", "The next pass for its iree_linalg_ext.attention is to-online"),
        ("tiny", "lift-attention", "has no softmax between two products"),
        ("tiny", "fuse-broadcast", "has no broadcast or transpose"),
        ("tiny", "fuse-broadcast{into=producer}", "has no input that one op widens"),
        ("prefix_cache", "to-online", "Run lift-attention first"),
    ],
)
def test_a_pass_that_cannot_apply_says_why(opt, example, passes, reason):
    out, err = opt(f"{example} --passes {passes}")
    assert out == str(al.load(example))
    assert reason in err
    assert err == f"note: {al.load(example).opt(passes).notes[0]}\n"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--passes to_online", "no pass 'to_online'; choose from lift-attention,"),
        ("--passes tile=16", "as in tile{block_kv=16}"),
        ("--passes tile{block_kv=16", "must end with }"),
        ("--passes tile{block_kv=0}", "block_kv is '0'; it must be a whole number from 1"),
        ("--passes tile{size=4}", "no option 'size'; it has block_kv"),
        ("--passes fuse-broadcast{into=extf}", "must be attention or producer"),
        ("--passes " + "tile," * 17, "limit is 16"),
        ("--dims 4", "needs --bytes"),
        ("--dims 4 --bytes", "nothing to size"),
    ],
)
def test_bad_input(opt, words, message):
    out, err = opt(f"tiny {words}", status=2)
    assert not out
    assert message in err


def test_a_rung_says_why_it_cannot_take_the_decomposed_loop():
    program = al.load("tiny").opt("to-online", "tile", "decompose")
    with pytest.raises(ValueError, match=r"math.exp2 .* a decomposed online softmax"):
        program.run(*program.random_inputs(), rung="cpu")


def test_passes_must_be_text():
    with pytest.raises(TypeError, match=r"opt\(\*passes\)"):
        al.load("tiny").opt(["to-online"])


def test_trace_gives_every_value_in_order():
    program = al.load("prefix_cache")
    args = program.random_inputs()
    steps = program.trace(*args)
    assert steps[0][:3] == ("%q", "argument", "tensor<1x8x6x64xf16>")
    assert steps[-1][:2] == ("%out", "migraphx.dot")
    assert (steps[-1].array == program.run(*args, rung="interpreter")[0]).all()
    values = {step.name: step.array for step in steps}
    assert (values["%row_max"] == values["%logits"].max(-1, keepdims=True)).all()


def test_a_notebook_shows_the_text_as_text():
    text = examples()["tiny"].replace("@tiny", '@"</pre><b>"')
    shown = al.parse(text).opt("tile")._repr_html_()
    assert shown.count("<") == 2
    assert "// tile: @&lt;/pre&gt;" in shown
    assert "tensor&lt;4x8xf32&gt;" in shown
