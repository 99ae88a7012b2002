import numpy as np
import pytest

from truejepa.data.importers.tables import read_table
from truejepa.errors import DataError

VALUES = np.array([[0.5, -1.25], [2, 0.003], [-0.75, 4]])


def read(tmp_path, text, columns=()):
    (tmp_path / "log.csv").write_bytes(text.encode())
    return read_table(tmp_path / "log.csv", columns)


@pytest.mark.parametrize(
    "text",
    [
        "dx,dy\n0.5,-1.25\n2,0.003\n-0.75,4\n",
        "\ufeffDX, Dy \r\n0.5, -1.25\r\n2, 3e-3\r\n-0.75, 4",
        "dx;dy\n0,5;-1,25\n2;0,003\n-0,75;4\n",
        "dx\tdy\n0.5\t−1.25\n2\t0.003\n-0.75\t4\n",
        '"dx", "dy"\n"0.5", "-1.25"\n"2", "0.003"\n"-0.75", "4"\n',
        "# dx dy\n0.5   -1.25\n2     0.003\n-0.75 4\n",
        '"dx","dy"\n"0,5","-1,25"\n"2","0,003"\n"-0,75","4"\n',
        "Trial 3 of 2026,\nExported,2026\n\ndx,dy\n0.5,-1.25\n,\n\n2,0.003\n-0.75,4\n,\n",
        "time,dx,dy,Remarks\ns,m/s,[rad]\n0,0.5,-1.25,fine\n1,2,0.003\n2,-0.75,4,slip\n",
        ",dx,dy\n0,0.5,-1.25\n1,2,0.003\n2,-0.75,4\n",
        "Time (s),frame_id,dx,dy,\n0.0,0,0.5,-1.25,\n0.1,1,2,0.003,\n0.2,2,-0.75,4,\n",
        "timestamp,dx,dy\n2026-01-02 10:00,0.5,-1.25\n2026-01-02 10:01,2,0.003\n2026-01-02 10:02,-0.75,4\n",
    ],
)
def test_a_table_as_people_save_it_gives_the_clean_result(tmp_path, text):
    table = read(tmp_path, text)
    assert table.names == ("dx", "dy")
    np.testing.assert_array_equal(table.values, VALUES)


@pytest.mark.parametrize(
    "text",
    [
        "0.5,-1.25\n2,0.003\n-0.75,4\n",
        "0,1\n0.5,-1.25\n2,0.003\n-0.75,4\n",
        ",0,1\n0,0.5,-1.25\n1,2,0.003\n2,-0.75,4\n",
    ],
)
def test_unnamed_columns_are_numbered(tmp_path, text):
    table = read(tmp_path, text)
    assert table.names == ("0", "1")
    np.testing.assert_array_equal(table.values, VALUES)


def test_an_index_finger_is_not_a_row_counter(tmp_path):
    assert read(tmp_path, "step,thumb,index\n0,1,0.3\n1,2,0.2\n").names == ("thumb", "index")


def test_columns_can_be_chosen_among_words(tmp_path):
    table = read(tmp_path, "note,dx,time\nok,1,5\n,2,6\nslip,3,7\n", ["Time", "dx"])
    assert table.values.tolist() == [[5, 1], [6, 2], [7, 3]]


@pytest.mark.parametrize(
    ("text", "fault"),
    [
        ("dx,dy\n1,\n2,3\n4,5\n", "line 2: '' in column 'dy'"),
        ("1,oops\n2,3\n4,5\n", "line 1: 'oops'"),
        ("dx,dy\n1,2\nNaN,3\n", "line 3: 'NaN'"),
        ("dx,dy\n1,2\n2,3\n3,4,5\n", "line 4: 3 values for the 2 columns"),
        ("Title\n\ndx,dy\n\n1,2\n\n2,3,\n3,x\n", "line 8: 'x'"),
        ('dx, dy, remarks\n"0,5", "1,25"\n', "is not a finite number"),
        ("grip\n0,5\n0,25\n", "2 values for the 1 columns"),
        ("dx dy\n1 0.5 2\n2 0.5 3\n", "3 values for the 2 columns"),
        ("grip\nNA\n0.1\n0.2\n", "line 2: 'NA'"),
        ("dx,dy\n1,2\n2,3\nTotal,5\n", "line 4: 'Total'"),
        ("dx;dy\n1,234;2\n12,500;3\n", "decimals or thousands"),
        ("dx;dy\n1.234;2,5\n", "decimals or thousands"),
        ("dx,DX\n1,2\n", "2 columns named 'dx'"),
        ("dx,dy\n", "no numbers"),
        ("time,frame\n1,2\n", "only counters"),
    ],
)
def test_a_doubtful_table_is_refused(tmp_path, text, fault):
    with pytest.raises(DataError, match=fault):
        read(tmp_path, text)


def test_arrays_load_but_pickles_do_not(tmp_path):
    np.save(tmp_path / "plain.npy", VALUES.astype(np.float64))
    np.testing.assert_array_equal(read_table(tmp_path / "plain.npy", ["1"]).values, VALUES[:, 1:])
    np.save(tmp_path / "holed.npy", [1, np.nan])
    with pytest.raises(DataError, match="row 1"):
        read_table(tmp_path / "holed.npy")
    np.save(tmp_path / "pickled.npy", np.array([{"a": 1}]))
    with pytest.raises(DataError, match="Save a plain array"):
        read_table(tmp_path / "pickled.npy")
