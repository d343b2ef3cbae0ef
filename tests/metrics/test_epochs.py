from pathlib import Path

from harness.metrics.epochs import Epochs


def test_a_table_that_excel_saved_gains_lines_and_columns():
    (path := Path("epochs.csv")).write_bytes(
        b"\xef\xbb\xbfepoch,step,train/loss,seconds\r\n0,7,1.5,2\r\n1,14,1.2,2\r\n"
    )
    table = Epochs(path, 1, None)
    for epoch, scores in ((1, {}), (2, {"val/loss": 0.5})):
        table.add({"step": 7 * (epoch + 1), "train/loss": 1.0}, 3.0)
        table.add_evaluation(scores)
        table.end(epoch)
    table.close()
    assert path.read_text() == "epoch,step,train/loss,val/loss,seconds\n0,7,1.5,,2\n1,14,1.0,,3.0\n2,21,1.0,0.5,3.0\n"
