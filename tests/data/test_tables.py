import pytest

from jaxlm.errors import UserError
from tests.data.reading import read


@pytest.fixture
def table(tmp_path):
    def texts(content, **options):
        (tmp_path / "a.csv").write_text(content)
        return read(tmp_path / "a.csv", **options)

    return texts


@pytest.mark.parametrize(
    "start",
    [
        "Content\n\nid,text\n",
        "Text\nid,text\n",
        "Content,\n,\nid,text\n",
        "Source,The harbour office\n\nid,text\n",
        "Author,Harbour office\nid,text\n",
        "Made by the office, in May\n\nid,text\n",
        "Exported,2024-01-02\nid,text\n",
        "sep=,\nid,text\n",
        "Boats; a list of text\n\n\n\nid,text\n",
    ],
)
def test_a_title_is_not_the_header_whatever_its_words(start, table, capsys):
    assert table(start + "1,oar\n2,sail\n") == ["oar", "sail"]
    assert "above the header" in capsys.readouterr().err


@pytest.mark.parametrize(
    "content",
    [
        "id,kind,body\n1,text,Ahoy\n2,image,A gull\n",
        "name,kind\nfirst,image\nsecond,text\nthird,text\n",
        "Posts\n\nid;kind;body\n7;Content;Ahoy\n8;text;A gull\n",
        'id,body\n1,"a note on\ntext\nand more"\n2,Ahoy\n3,Gull\n',
    ],
)
def test_a_value_is_not_the_header_whatever_its_words(content, table):
    with pytest.raises(UserError, match=r"no column 'text'. Its columns are '(id|name)'"):
        table(content)


def test_a_header_that_could_be_either_line_is_a_message(table):
    with pytest.raises(UserError, match="line 1 or line 2 may be the header"):
        table("Content\nname,text\nfirst,oar\nsecond,sail\n")


def test_one_column_keeps_its_commas(table):
    texts = ["oars, text and sails", "well, yes", "no"]
    assert table("\n".join(["text", *texts])) == texts


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ('id,text\n1, "a b"\n2, "c, ""d""\ne"\n3, f\n', ["a b", 'c, "d"\ne', "f"]),
        ("id, text\n1, a b\n", ["a b"]),
        ('id,text\n1, a b\n2," c"\n3,"he said, ""no"""\n', [" a b", " c", 'he said, "no"']),
        ('id,text\n1, "no" he said\n', [' "no" he said']),
    ],
)
def test_a_space_after_the_comma_is_text_unless_the_file_is_typed_so(content, expected, table):
    assert table(content) == expected


def test_short_rows_and_repeated_headers_are_reported(table, capsys):
    assert table("id,text,year\n1,oar,1990\n2,sail\n\nid,text,year\n3\n") == ["oar", "sail"]
    said = capsys.readouterr().err
    assert "line 3: fewer cells" in said and "this file: 2" in said and "repeat its header" in said


def test_rows_below_too_many_blank_lines_are_not_lost_in_silence(table):
    assert table("\n" * 50) == []
    with pytest.raises(UserError, match="no header in its first 20 lines"):
        table("\n" * 50 + "id,text\n1,oar\n")
