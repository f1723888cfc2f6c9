import textwrap
from pathlib import Path

import numpy as np
import pytest
import xlsxwriter
from scipy import io, sparse

from dro_transformer import ecct
from dro_transformer._support.errors import DROWarning, InputError

DATA = Path(__file__).parent / "data"
H = np.array([[1, 0, 1, 1, 0], [0, 1, 1, 0, 0], [1, 1, 1, 0, 1]], np.uint8)
DENSE = "1 0 1 1 0\n0 1 1 0 0\n1 1 1 0 1\n"
PADDED = (
    "5 3\n3 4\n2 2 3 1 1\n3 2 4\n1 3 0\n2 3 0\n1 2 3\n1 0 0\n3 0 0\n1 3 4 0\n2 3 0 0\n1 2 3 5\n"
)
UNPADDED = PADDED.replace(" 0", "")
SAVED_AS = {
    "plain": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 without a mark": lambda text: text.encode("utf-16-be"),
    "old mac": lambda text: text.replace("\n", "\r").encode(),
    "commas": lambda text: text.replace(" ", ", ").replace("\n", ",,\n").encode(),
    "semicolons": lambda text: ("sep=;\n" + text.replace(" ", ";")).encode(),
    "tabs and blanks": lambda text: text.replace(" ", "\t").replace("\n", " \n\n").encode(),
    "comments": lambda text: ("# n = 5, é\n" + text.replace("\n", " % 1\n")[:-1]).encode("cp1252"),
    "decimals": lambda text: text.replace(" ", ".000e+00 ").encode(),
}


@pytest.fixture
def read(tmp_path):
    def write_and_read(content, **options):
        path = tmp_path / "code.txt"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return ecct.read_parity_check(path, **options)

    return write_and_read


@pytest.mark.parametrize("form", SAVED_AS)
@pytest.mark.parametrize("text", [DENSE, "3 5\n" + DENSE, PADDED, UNPADDED])
def test_text_as_users_save_it(read, text, form):
    matrix = read(SAVED_AS[form](text))
    assert matrix.dtype == np.uint8
    assert np.array_equal(matrix, H)


@pytest.mark.parametrize("text", [DENSE.replace(" ", ""), str(H), "Parity checks\n" + DENSE])
def test_other_dense_spellings(read, text):
    assert np.array_equal(read(text), H)


@pytest.mark.parametrize("empty", ["", "0"])
def test_an_alist_with_an_unchecked_bit(read, empty):
    assert read(f"3 1\n1 2\n1 0 1\n2\n1\n{empty}\n1\n1 3\n").tolist() == [[1, 0, 1]]


@pytest.mark.parametrize("text", [PADDED, UNPADDED])
@pytest.mark.parametrize("width", [3, 5, 8, 200])
def test_an_alist_with_its_lines_broken_anywhere(read, text, width):
    wrapped = "\n".join(textwrap.fill(line, width) for line in text.splitlines())
    assert np.array_equal(read(wrapped), H)
    assert np.array_equal(read(textwrap.fill(text, width)), H)


def test_an_alist_with_the_checks_first(read):
    lines = PADDED.splitlines()
    text = "\n".join(["3 5", "4 3", lines[3], lines[2], *lines[9:], *lines[4:9]])
    with pytest.raises(InputError, match=r"5 checks on only 3 bits\. Give transpose=True"):
        read(text)
    assert np.array_equal(read(text, transpose=True), H)
    assert np.array_equal(read(text, transpose=False), H.T)
    assert np.array_equal(read(DENSE, transpose=True), H.T)


def test_base_matrices(read, tmp_path):
    one, two, zero = np.roll(np.eye(3), 1, axis=1), np.roll(np.eye(3), 2, axis=1), np.zeros((3, 3))
    expected = np.block([[np.eye(3), zero, two], [one, two, zero]])
    assert np.array_equal(read("0 -1 2\n1 2 -1", block_size=3), expected)
    assert np.array_equal(read("0 . 2\n1 2 -", block_size=3), expected)
    assert np.array_equal(read("3 2 3\n0 -1 2\n1 2 -1"), expected)
    assert np.array_equal(read("1+2 -1", block_size=3), np.hstack([one + two, zero]))
    assert np.array_equal(read("5 3 1\n" + DENSE.replace("0", "-").replace("1", "0")), H)
    np.save(tmp_path / "base.npy", [[0.0, -1, 2], [1, 2, -1]])
    assert np.array_equal(ecct.read_parity_check(tmp_path / "base.npy", block_size=3), expected)
    with pytest.raises(InputError, match="block_size"):
        ecct.read_parity_check(tmp_path / "base.npy")


def test_a_puncturing_line_is_no_row(read):
    expected = ecct.read_parity_check(DATA / "base.qc")
    with pytest.warns(DROWarning, match="line 7 punctures 1 of 6"):
        assert np.array_equal(ecct.read_parity_check(DATA / "punctured.qc"), expected)
    assert read("3 1 2\n0 -1 1\n1 1 1").tolist() == [[1, 0, 0, 0, 0, 1], [0, 1, 0, 0, 1, 0]]


def test_a_5g_base_graph(read):
    table = (DATA / "base_graph.csv").read_text()
    assert np.array_equal(read(table, block_size=8), ecct.read_parity_check(DATA / "base.qc"))
    last_set = "57 -1 9 46 168 -1\n12 12 -1 179 0 64\n-1 139 63 47 -1 168"
    assert np.array_equal(read(table, block_size=240), read(last_set, block_size=240))
    for block_size in (None, 17, 768):
        with pytest.raises(InputError, match="5G base graph"):
            read(table, block_size=block_size)
    for cut, line in ((";135;132;12", 7), (";12\n;1;230", 7), (";55", 4)):
        with pytest.raises(InputError, match=f"line {line}: "):
            read(table.replace(cut, "\n;1;230" if "230" in cut else ""), block_size=8)


def test_a_workbook_is_called_one(tmp_path):
    with xlsxwriter.Workbook(tmp_path / "code.xlsx") as book:
        book.add_worksheet().write_row(0, 0, [1, 1, 0])
    with pytest.raises(InputError, match=r"is a workbook\. Save .* as CSV"):
        ecct.read_parity_check(tmp_path / "code.xlsx")


@pytest.mark.parametrize(
    ("text", "block_size", "fault"),
    [
        ("0 -1 0 0\n-1 0 0 -1", None, "line 1: -1 is not 0 or 1.*block_size"),
        ("0 1 0 0\n1 0 5 1", None, "line 2: 5 is not 0 or 1"),
        ("0 1 0 0\n1 0 5 1", 4, "line 2: 5 is not -1 or distinct shifts from 0 to 3"),
        ("4 1 8\n1 0 5 1", 6, "line 1: the header's block size 8"),
        ("4 1 8\n1 0 5 1\n1 0 5 1", None, "line 1: .* 2 rows follow"),
        ("4 2 8\n1 0 5 1", None, "line 1: .* 1 rows follow"),
        ("4 1 99999999999\n1 0 5 1", None, "limit"),
        ("# H\n1 0 1\n1 0\n0 1 1", None, "line 3: this row has 2 entries"),
        ("1 0 1 1\n1 x 0 1", None, "line 2: 'x'"),
        ("#DIV/0!,0,1,1\n1,1,0,1", None, "line 1: '#DIV/0!'"),
        ("1 0 0.5 1", None, "line 1: '0.5'"),
        ("1,,1,0\n,1,1,0", None, "line 1: a cell is empty"),
        ("", None, "no numbers"),
        ("0 0\n0 0", None, "no ones"),
        (b"\x89PNG\r\n\x1a\n" + bytes(range(256)), None, "not text"),
        (PADDED, 4, "an alist"),
        ("99999999999 3\n3 4", None, "line 1: .*limit"),
        (PADDED[:-8], None, "line 11: the file ends here, before the end of the list of row 3"),
        (PADDED + "1 2\n", None, "line 13: there is more"),
        (
            PADDED.replace("2 2 3 1 1", "2 2 3 1"),
            None,
            "line 5: the column weights and the row weights differ",
        ),
        (PADDED.replace("3 4\n", "2 4\n"), None, "line 3: a column weight"),
        (PADDED.replace("1 3 0", "1 0 0"), None, "line 5: column 1 has weight 2"),
        (PADDED.replace("1 3 0", "1 4 0"), None, "line 5: column 1 lists 4, outside"),
        (PADDED.replace("1 3 0", "1 1 0"), None, "line 5: column 1 lists 1 twice"),
        (PADDED.replace("1 3 0", "1 2 0"), None, "line 5: row 2 and column 1 disagree"),
    ],
)
def test_a_damaged_file_is_refused_with_its_line(read, text, block_size, fault):
    with pytest.raises(InputError, match=f"code.txt.*{fault}"):
        read(text, block_size=block_size)


WRITERS = {
    "dense.npy": lambda path: np.save(path, np.asfortranarray(H, ">f8")),
    "dense.npz": lambda path: np.savez(path, matrix=H, n=5),
    "sparse.npz": lambda path: sparse.save_npz(path, sparse.csc_array(H)),
    "dense.mat": lambda path: io.savemat(path, {"G": np.eye(2), "H": H}, do_compression=True),
    "sparse.mat": lambda path: io.savemat(path, {"n": 5, "A": sparse.csc_array(H.astype(bool))}),
    "old.mat": lambda path: io.savemat(path, {"A": H.astype(float)}, format="4"),
}


@pytest.mark.parametrize("name", WRITERS)
def test_binary_files_whole_and_cut(tmp_path, name):
    path = tmp_path / name
    WRITERS[name](path)
    assert np.array_equal(ecct.load_code(str(path)).parity_check.toarray(), H)
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(InputError, match=name):
        ecct.read_parity_check(path)


def test_binary_files_that_cannot_be_used(tmp_path):
    np.save(tmp_path / "objects.npy", np.array([[{}]]), allow_pickle=True)
    io.savemat(tmp_path / "two.mat", {"A": H, "B": H})
    (tmp_path / "new.mat").write_bytes(b"MATLAB 7.3".ljust(124) + b"\0\2IM" + bytes(400))
    faults = {"objects.npy": "plain", "two.mat": "name H", "new.mat": "-v7", "no.alist": "exist"}
    for name, fault in faults.items():
        with pytest.raises(InputError, match=fault):
            ecct.load_code(str(tmp_path / name))


def test_a_damaged_tag_in_a_mat_file(tmp_path):
    io.savemat(path := tmp_path / "code.mat", {"H": H})
    content = bytearray(path.read_bytes())
    content[144] = 0  # the variable's class
    path.write_bytes(content)
    with pytest.raises(InputError, match="damaged"):
        ecct.read_parity_check(path)
