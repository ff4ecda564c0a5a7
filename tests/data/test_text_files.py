import bz2
import gzip
import lzma
import re
import shutil
import sys
import zipfile

import benchmarking
import numpy as np
import pytest
import xopen

from jaxlm.data.options import DataConfig
from jaxlm.data.text.prompts import read_prompts
from jaxlm.errors import UserError
from tests.data.reading import read
from tests.helpers import sentences, train_flags

SAMPLES = {
    "cp1251": "Лодка отошла от берега рано утром, и к полудню ветер совсем стих.",
    "koi8-r": "Лодка отошла от берега рано утром, и к полудню ветер совсем стих.",
    "cp1250": "Łódź odpłynęła wcześnie rano, a około południa wiatr zupełnie ucichł na jeziorze.",
    "cp1252": "The café’s boat left early – “on time”, they said.",
    "cp1253": "Η βάρκα έφυγε νωρίς το πρωί και το μεσημέρι ο άνεμος σταμάτησε.",
    "gbk": "小船一大早就离开了岸边，到了中午风完全停了。",
    "shift_jis": "小舟は朝早く岸を離れ、昼には風がすっかりやんだ。",
}


@pytest.mark.parametrize("encoding", SAMPLES)
@pytest.mark.parametrize("plain_rows", [0, 60_000])
def test_a_legacy_encoding_is_found_and_named_also_after_much_ascii(encoding, plain_rows, tmp_path, capsys):
    (path := tmp_path / "a.txt").write_bytes(
        b"nothing but plain words\n" * plain_rows + SAMPLES[encoding].encode(encoding)
    )
    assert "".join(read(path)).endswith(SAMPLES[encoding])
    said = capsys.readouterr().err
    assert said.count("Warning") == 1 and "data.encoding" in said
    assert encoding != "cp1251" or "1251" in said


@pytest.mark.parametrize("text", ["café", "naïve £5", "Straße", "5 °C", "“a”", "señor", "à bientôt", "Zoë – 3 €"])
def test_a_few_western_letters_are_not_taken_for_another_script(text, tmp_path):
    (path := tmp_path / "a.csv").write_bytes(f"id,text\n1,{text}\n".encode("cp1252"))
    assert read(path) == [text]


@pytest.mark.parametrize("text", ["~{a~}", "\x1b[31mred\x1b[0m", "\x1b$B", "+AGE-", "BZ", "é"])
def test_valid_utf8_is_never_second_guessed(text, tmp_path, capsys):
    (path := tmp_path / "a.txt").write_text(text)
    assert read(path) == [text]
    assert not capsys.readouterr().err


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_zero_bytes_are_binary_unless_a_mark_or_the_user_names_the_encoding(encoding, tmp_path):
    text = SAMPLES["cp1252"]
    (path := tmp_path / "a.txt").write_bytes(text.encode(encoding))
    with pytest.raises(UserError, match=r"binary data.*data\.encoding"):
        read(path)
    assert read(path, encoding=encoding) == [text]
    path.write_bytes(f"\ufeff{text}".encode(encoding))
    assert read(path) == [text]


@pytest.mark.parametrize("encoding", ["", "utf-8", "utf-16", "latin-1"])
@pytest.mark.parametrize("name", ["train_0.bin", "train_0.npy", "train_0.bin.gz"])
def test_token_shards_are_never_text(name, encoding, tmp_path):
    ids = np.array([0xFEFF, *[0x4E2D, 0x6587] * 500], np.uint16)  # valid UTF-16, with its mark
    with xopen.xopen(tmp_path / name, "wb", threads=0) as file:
        np.save(file, ids) if name.endswith("npy") else file.write(ids.tobytes())
    for source in (tmp_path / "train_*", tmp_path):
        with pytest.raises(UserError, match="binary data, not text"):
            read(source, encoding=encoding)


@pytest.mark.parametrize("encoding", ["", "utf-8"])
@pytest.mark.parametrize("dtype", ["uint8", "uint16", "uint32"])
def test_ids_are_told_by_their_content_under_any_name(dtype, encoding, tmp_path):
    np.random.default_rng(0).integers(1, 66, 3000).astype(dtype).tofile(tmp_path / "shard")
    with pytest.raises(UserError, match="binary data"):
        read(tmp_path / "shard", encoding=encoding)


@pytest.mark.parametrize("name", ["rows.xlsx", "ROWS.XLS", "rows.ods"])
def test_a_spreadsheet_is_to_be_saved_as_csv(name, tmp_path):
    with zipfile.ZipFile(tmp_path / name, "w") as archive:
        archive.writestr("xl/workbook.xml", "<workbook/>")
    for source in (tmp_path / name, tmp_path):
        with pytest.raises(UserError, match="Save it as CSV"):
            read(source)


def test_a_named_encoding_settles_the_doubt(tmp_path, capsys):
    (path := tmp_path / "a.csv").write_bytes("text\nда\n".encode("cp866"))
    assert read(path, encoding="cp866") == [x.text for x in read_prompts(str(path), encoding="cp866")] == ["да"]
    assert not capsys.readouterr().err
    with pytest.raises(UserError, match=r"line 2: bytes that are not utf-8.*data\.encoding"):
        read(path, encoding="utf-8")
    for name in ("klingon", "hex"):
        with pytest.raises(UserError, match=f"no encoding '{name}'"):
            DataConfig(encoding=name)


@pytest.mark.parametrize("suffix", [".gz", ".zst", ".xz", ".bz2"])
def test_compressed_files_are_read_and_cut_ones_refused(suffix, tmp_path):
    path = tmp_path / f"a.jsonl{suffix}"
    with xopen.xopen(path, "wt", encoding="utf-8-sig", threads=0) as file:
        file.write('{"text": "café"}\n' * 3)
    assert read(path) == read(tmp_path) == ["café"] * 3
    path.write_bytes(path.read_bytes()[:-6])
    with pytest.raises(UserError, match="Cannot read"):
        read(path)


@pytest.mark.parametrize("name", ["a.txt", "a.txt.gz"])
@pytest.mark.parametrize("pack", [bytes, gzip.compress, bz2.compress, lzma.compress])
def test_the_content_decides_how_a_file_is_unpacked(name, pack, tmp_path):
    (tmp_path / name).write_bytes(pack(b"a boat"))
    assert read(tmp_path / name) == ["a boat"]


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_100_mb_document_among_small_ones_trains_in_under_1_gb(tmp_path):
    (folder := tmp_path / "texts").mkdir()
    text = "\n".join(sentences(2000)) + "\n"
    (folder / "large.txt").write_text(text * (10**8 // len(text) + 1))
    for i in range(20):
        (folder / f"{i}.txt").write_text(" ".join(sentences(20, seed=i)))
    flags = train_flags("tiny", tmp_path / "run", folder, tokenizer__name="bpe", train__eval_batches=1)
    # The process reads its own peak: the one that its parent is told of starts at the parent's.
    program = "from jaxlm.train import main; assert not main(); print(open('/proc/self/status').read())"
    output = benchmarking.run_python(["-c", program, *flags], JAXLM_CACHE=tmp_path / "cache").output
    peak = int(re.search(r"VmHWM:\s+(\d+)", output)[1]) * 1024
    print(f"The peak was {peak / 1e9:.2f} GB")
    assert "19 documents" in output and peak < 1e9
    shutil.rmtree(tmp_path)
