"""What a notebook shows for a report and for a layout."""

from xml.etree import ElementTree

import pytest

import attnladder as al
from attnladder.reference.lanes.chaining import chain
from attnladder.reference.lanes.instructions import INSTRUCTIONS


def shown(thing):
    return ElementTree.fromstring(f"<div>{thing._repr_html_()}</div>")


def tables(thing):
    return [
        [[int(cell.text) for cell in row.iter("td")] for row in table.findall("tr")[1:]]
        for table in shown(thing).iter("table")
    ]


@pytest.mark.usefixtures("light_probes")
def test_a_report_shows_its_text_and_a_kernels_words_stay_text():
    def kernel(q, k, v):
        raise RuntimeError("<script>$1 & $2</script>")

    report = al.check(kernel, dtype="f32", limits={"max_queries": 4, "max_keys": 4})
    lines = ["".join(line.itertext()) for line in shown(report).iter("pre")]
    assert lines == [line.strip().removeprefix("1. ") for line in str(report).splitlines()]
    assert "<script>$1 & $2</script>" in "".join(lines)


@pytest.mark.parametrize("instruction", INSTRUCTIONS.values(), ids=INSTRUCTIONS)
def test_the_tables_of_an_instruction_are_its_layouts(instruction):
    layouts = filter(None, (instruction.a, instruction.b, instruction.d))
    assert tables(instruction) == [layout.owners[0].tolist() for layout in layouts]
    assert tables(instruction.d) == tables(instruction)[-1:]
    link = chain(instruction, instruction)
    assert tables(link) == [link.held_by.tolist(), link.needed_by.tolist()]
